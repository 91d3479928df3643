import { SPARE_DRIVES, TAP, type MachineShape, type VmmIdentity } from '../driver';

export const QEMU_BINARY = 'qemu-system-x86_64';
/** A heap of huge pages spares nearly half the time that QEMU takes to build its machine. */
export const QEMU_COMMAND = ['env', 'GLIBC_TUNABLES=glibc.malloc.hugetlb=1', QEMU_BINARY] as const;

/** Sockets on which QEMU listens, so that a later owner can connect too. */
export const SOCKETS = { qmp: 'qmp.sock', agent: 'agent.sock' } as const;

/** Sockets that QEMU inherits. Given a folder to listen in, it uses the first only to say so, and not the second. */
export const QMP_FD = 3;
export const AGENT_FD = 4;
export const STATE_FD = 5;

/** As large as any volume, since QEMU does not tell a guest that a drive was swapped for a larger. */
const SPARE_BYTES = 2 ** 40;

/** Emulated `rep movsb` moves a byte at a time, and five-level paging slows every TLB miss. */
export const EMULATED_CPU = 'max,erms=off,fsrm=off,la57=off';

/**
 * The machine that every QEMU snapshot is restored onto: changing a device here strands them all.
 * QEMU stops before it builds the machine, to be told its memory and root disk over QMP.
 */
export function qemuArguments(
  shape: MachineShape,
  accelerator: VmmIdentity['accelerator'],
  { socketsDir, tap }: { socketsDir?: string; tap?: boolean } = {},
): string[] {
  const socket = (id: keyof typeof SOCKETS, fd: number) =>
    socketsDir === undefined
      ? `socket,id=${id},fd=${fd}`
      : `socket,id=${id},path=${socketsDir}/${SOCKETS[id]},server=on,wait=off`;
  const spares = Array.from({ length: SPARE_DRIVES }, (_, index) => [
    ['-blockdev', `null-co,node-name=spare${index},size=${SPARE_BYTES},read-zeroes=on`],
    [
      '-device',
      `virtio-blk-device,id=spare${index}-device,drive=spare${index},serial=spare${index},werror=report,rerror=report`,
    ],
  ]).flat();
  // On parallel threads, QEMU 7.2 can run stale code while the kernel patches itself, which panics it.
  const threads = shape.vcpus > 1 ? 'single' : 'multi';
  return [
    ['-nodefaults', '-no-user-config', '-no-reboot', '--preconfig'],
    ['-display', 'none'],
    ['-sandbox', 'on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny'],
    ['-machine', 'microvm,acpi=on,rtc=on,pcie=off,usb=off,suppress-vmdesc=on'],
    accelerator === 'kvm'
      ? ['-accel', 'kvm', '-cpu', 'host']
      : ['-accel', `tcg,tb-size=192,thread=${threads}`, '-cpu', EMULATED_CPU],
    ['-smp', `${shape.vcpus}`, '-m', `${shape.memoryMib}M`],
    ['-global', 'virtio-mmio.force-legacy=false'],
    // With these two, a migration stream is just the devices, as xen-save-devices-state writes it.
    ['-global', 'migration.send-configuration=off', '-global', 'migration.store-global-state=off'],
    // A restored guest would announce its address, to a link that has no switch to tell.
    ['-global', 'migration.announce-rounds=0'],
    ['-chardev', socket('qmp', QMP_FD), '-mon', 'qmp,mode=control'],
    socketsDir ? ['-chardev', `socket,id=ready,fd=${QMP_FD}`, '-mon', 'ready,mode=control'] : [],
    ['-chardev', 'stdio,id=console,signal=off', '-serial', 'chardev:console'],
    ['-chardev', socket('agent', AGENT_FD)],
    ['-device', 'virtio-serial-device,max_ports=2'],
    ['-device', 'virtserialport,chardev=agent,name=offshoot.agent'],
    // By default a full host disk would stop the guest, which would still be listed as running.
    [
      '-device',
      'virtio-blk-device,id=root-device,drive=root,serial=root,werror=report,rerror=report',
    ],
    ...spares,
    // Behind a hub, the NIC is the same device with a tap and without.
    ['-netdev', 'hubport,id=net,hubid=0'],
    tap ? ['-netdev', `tap,id=tap,ifname=${TAP},script=no,downscript=no,vnet_hdr=off`] : [],
    tap ? ['-netdev', 'hubport,id=out,hubid=0,netdev=tap'] : [],
    ['-device', 'virtio-net-device,netdev=net,mac=06:00:00:00:00:02'],
    ['-device', 'virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on'],
  ].flat();
}
