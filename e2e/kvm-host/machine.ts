import { existsSync, lstatSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';

/** The descriptors that the machine's process is given. */
export const FD = { stdout: 3, stderr: 4, status: 5, console: 6, initramfs: 7, scratch: 8 };

const SYSTEM_FOLDERS = ['/usr', '/etc', '/opt', '/bin', '/sbin', '/lib', '/lib64'];
const VIRTIOFSD = ['/usr/libexec/virtiofsd', '/usr/lib/qemu/virtiofsd'];

/**
 * This model has the CPUID leaves that Firecracker reads, which `max` lacks. Its name tells the
 * Firecracker driver to keep guests off XSAVE. Some programs use AVX on its flag alone, without
 * asking whether XSAVE is on, so that goes too. So does CMPXCHG16B, after which QEMU 7.2 can
 * leave garbage in the flags, and panic a kernel.
 */
const CPU = 'EPYC,+svm,+npt,-cx16,-avx,-avx2,-fma,-f16c,model-id=QEMU TCG CPU';

export interface MachineSpec {
  kernelPath: string;
  /** Shared read-only at the same paths, on top of the system's own folders. */
  shared: string[];
  memoryMib: number;
}

/**
 * The command that runs QEMU and virtiofsd with no network and a read-only view of the files,
 * and ends both when its parent dies.
 */
export function machineCommand(spec: MachineSpec): string[] {
  const virtiofsd = VIRTIOFSD.find((path) => existsSync(path));
  if (!virtiofsd) throw new Error('virtiofsd is missing: run `npm run setup -- --tests`');
  // virtiofsd must be root, if only in a user namespace. QEMU's own also drops its groups, which
  // a namespace allows only if it maps the account's range from /etc/subgid.
  const asRoot = [
    'unshare',
    '--map-root-user',
    ...(virtiofsd.includes('qemu') ? ['--map-auto'] : []),
  ];
  return [
    ...(process.getuid?.() === 0 ? [] : asRoot),
    ...['bwrap', '--die-with-parent', '--unshare-pid', '--unshare-net'],
    ...['--proc', '/proc', '--dev', '/dev', '--dir', '/run', '--dir', '/var/run'],
    ...view('', spec.shared),
    ...view('/share', spec.shared),
    ...['--chdir', '/', 'sh', join(checkoutRoot(), 'e2e/kvm-host/launch.sh'), virtiofsd],
    ...qemuArguments(spec),
  ];
}

function view(prefix: string, shared: string[]): string[] {
  const system = SYSTEM_FOLDERS.filter((path) => existsSync(path)).flatMap((path) =>
    lstatSync(path).isSymbolicLink()
      ? ['--symlink', readlinkSync(path), prefix + path]
      : ['--ro-bind', path, prefix + path],
  );
  const parents = [...SYSTEM_FOLDERS, ...shared];
  const others = shared.filter(
    (path) =>
      !SYSTEM_FOLDERS.includes(path) && !parents.some((parent) => path.startsWith(`${parent}/`)),
  );
  // bubblewrap would make the folders on the way with mode 0700.
  const bind = (path: string) => [
    ...['--perms', '0755', '--dir', join(prefix + path, '..')],
    ...['--ro-bind', path, prefix + path],
  ];
  return ['--perms', '0755', '--dir', prefix || '/', ...system, ...others.flatMap(bind)];
}

function qemuArguments({ kernelPath, memoryMib }: MachineSpec): string[] {
  const kernelArguments = [
    'console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check nosoftlockup',
    // These only cost time under emulation.
    'mitigations=off norandmaps cryptomgr.notests audit=0',
    // virtiofsd fills pages behind QEMU's back, and QEMU would go on running the code that they
    // held before. Zeroing each new page first makes it forget that code.
    'init_on_alloc=1',
  ];
  const ports = (['stdout', 'stderr', 'status'] as const).flatMap((name, index) => [
    ...['-chardev', `socket,id=${name},fd=${FD[name]}`],
    ...['-device', `virtserialport,chardev=${name},nr=${index + 1}`],
  ]);
  return [
    ...['-nodefaults', '-no-user-config', '-no-reboot', '-display', 'none'],
    ...['-accel', 'tcg', '-cpu', CPU],
    // With more, QEMU 7.2 can run stale code while the kernel patches itself, which panics it.
    ...['-smp', '1'],
    ...['-machine', 'q35,memory-backend=ram,sata=off,smbus=off', '-m', `${memoryMib}`],
    ...['-object', `memory-backend-memfd,id=ram,size=${memoryMib}M,share=on`],
    ...['-kernel', kernelPath, '-initrd', `/proc/self/fd/${FD.initramfs}`],
    ...['-append', kernelArguments.join(' ')],
    ...['-chardev', `socket,id=console,fd=${FD.console}`, '-serial', 'chardev:console'],
    ...['-chardev', 'socket,id=share,path=/run/virtiofsd.sock'],
    ...['-device', 'vhost-user-fs-pci,chardev=share,tag=share'],
    ...['-drive', `file=/proc/self/fd/${FD.scratch},format=raw,if=virtio,cache=unsafe`],
    ...['-device', 'virtio-rng-pci', '-device', 'virtio-serial-pci', ...ports],
  ];
}
