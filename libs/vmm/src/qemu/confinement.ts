import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import type { Probe } from '../kvm-probe';
import { MAKE_TAP } from '../tap';
import { QEMU_BINARY } from './command-line';

/** Where QEMU sees its own folder, and blockd's exports. */
export const WORK_DIR = '/work';
export const BLOCKS_DIR = '/blocks';
/** bubblewrap reports QEMU's process id here. */
export const INFO_FD = 6;
/** It reads a seccomp filter from here. */
export const FILTER_FD = 7;

/** glibc reads these before it gives its heap huge pages. */
const HUGE_PAGE_SETTINGS = '/sys/kernel/mm/transparent_hugepage';
const HUGE_PAGE_PARENTS = ['/sys', '/sys/kernel', '/sys/kernel/mm'];

const NAMESPACES = [
  ['bwrap', '--unshare-pid', '--unshare-ipc', '--unshare-uts', '--as-pid-1'],
  ['--ro-bind', '/usr', '/usr', '--perms', '0755', '--dir', '/dev'],
  ...HUGE_PAGE_PARENTS.map((dir) => ['--perms', '0755', '--dir', dir]),
  ...['/bin', '/lib', '/lib64', HUGE_PAGE_SETTINGS].map((dir) => ['--ro-bind-try', dir, dir]),
  ...['/dev/null', '/dev/urandom'].map((device) => ['--dev-bind', device, device]),
].flat();

const WITH_TAP = `set -e; uid=$1; shift
${MAKE_TAP}
exec "$@"`;

export interface Confinement {
  workDir: string;
  blocksDir: string;
  uid: number | null;
  /** A KVM device node that the VMM's user can open. */
  kvmDevice: string | null;
  /** The like for the tap. Without it, QEMU's network namespace is empty. */
  tunDevice: string | null;
}

/**
 * The command prefix that shows QEMU nothing but the system's programs, its own folder and
 * blockd's mount, where it can open only the exports whose random names it is told.
 */
export function confine({ workDir, blocksDir, uid, kvmDevice, tunDevice }: Confinement): string[] {
  return [
    tunDevice ? ['unshare', '--net', 'sh', '-c', WITH_TAP, 'tap', `${uid}`] : [],
    NAMESPACES,
    tunDevice
      ? ['--perms', '0755', '--dir', '/dev/net', '--dev-bind', tunDevice, '/dev/net/tun']
      : ['--unshare-net'],
    ['--info-fd', `${INFO_FD}`, '--seccomp', `${FILTER_FD}`],
    ['--bind', workDir, WORK_DIR, '--bind', blocksDir, BLOCKS_DIR],
    kvmDevice ? ['--dev-bind', kvmDevice, '/dev/kvm'] : [],
    ['--remount-ro', '/'],
    uid === null
      ? []
      : [
          ...['--cap-drop', 'ALL', '--cap-add', 'CAP_SETUID', '--cap-add', 'CAP_SETGID'],
          ...['setpriv', `--reuid=${uid}`, `--regid=${uid}`, '--clear-groups', '--inh-caps=-all'],
        ],
  ].flat();
}

/** Runs QEMU in its namespaces, to learn its version and that it can be confined here. */
export async function probeQemu(): Promise<Probe & { version: string }> {
  try {
    const [program = '', ...rest] = [...NAMESPACES, '--unshare-net', QEMU_BINARY, '--version'];
    const { stdout } = await promisify(execFile)(program, rest, { timeout: 60_000 });
    const version = /version (\d+\.\d+\.\d+)/.exec(stdout)?.[1] ?? 'unknown';
    return { usable: true, reason: `QEMU ${version} runs under bubblewrap`, version };
  } catch (error) {
    const { code, stderr } = error as { code?: unknown; stderr?: string };
    const reason =
      code === 'ENOENT'
        ? 'bubblewrap is not installed'
        : `QEMU does not run under bubblewrap, which needs root or user namespaces: ${stderr?.trim()}`;
    return { usable: false, reason, version: 'unknown' };
  }
}
