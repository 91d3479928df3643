import { SPARE_DRIVES, TAP, type MachineShape } from '../driver';
import { kernelArguments, kvmArguments } from '../kernel-arguments';

/** Names in every jail's root. Snapshots record the drives' and the vsock's, so they are fixed. */
export const FILES = {
  disk: 'disk',
  memory: 'memory',
  /** With the number of its spare drive. */
  inserted: 'inserted',
  vsock: 'vsock.sock',
  kernel: 'kernel',
  initramfs: 'initramfs',
  loadedState: 'loaded-state',
  savedState: 'saved-state',
  diff: 'memory-diff',
  /** Tells a later owner that the guest went on after a snapshot that may have failed. */
  dirtyPagesLost: 'dirty-pages-lost',
} as const;

export const SPARES = Array.from({ length: SPARE_DRIVES }, (_, index) => `spare${index}`);
export const SPARE_BYTES = 4096;
export const AGENT_PORT = 1024;

/** The API requests, in order, that describe a new guest. A snapshot keeps all of it for ever. */
export function machineResources(shape: MachineShape): [path: string, body: object][] {
  // The default cache type would ignore the guest's flushes.
  const drive = (id: string, file: string): [string, object] => [
    `/drives/${id}`,
    {
      drive_id: id,
      path_on_host: `/${file}`,
      is_root_device: id === 'root',
      cache_type: 'Writeback',
    },
  ];
  return [
    [
      '/machine-config',
      { vcpu_count: shape.vcpus, mem_size_mib: shape.memoryMib, track_dirty_pages: true },
    ],
    [
      '/boot-source',
      {
        kernel_image_path: `/${FILES.kernel}`,
        initrd_path: `/${FILES.initramfs}`,
        // The keyboard controller's reset line is how a guest ends Firecracker. The machine has
        // one serial port, and each probe for another would be logged as an error.
        boot_args: kernelArguments('vsock', ['reboot=k', '8250.nr_uarts=1', ...kvmArguments()]),
      },
    ],
    drive('root', FILES.disk),
    ...SPARES.map((name) => drive(name, name)),
    [
      '/network-interfaces/eth0',
      { iface_id: 'eth0', host_dev_name: TAP, guest_mac: '06:00:00:00:00:02' },
    ],
    ['/vsock', { guest_cid: 3, uds_path: `/${FILES.vsock}` }],
    ['/balloon', { amount_mib: 0, deflate_on_oom: true, free_page_reporting: true }],
  ];
}
