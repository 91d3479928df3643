import { succeeds } from '@offshoot/assets';

const NAMESPACES = ['--mount', '--pid', '--fork', '--kill-child', '--mount-proc'];

/** As root, the words that run a program in mount and process namespaces of its own. */
export const AS_ROOT = ['unshare', ...NAMESPACES];

/**
 * The words that run a program as root in namespaces of its own, which end with the caller.
 * Null if this account cannot, or a tool that an assembly needs is missing.
 */
export async function isolation(): Promise<string[] | null> {
  const mapping = process.getuid?.() === 0 ? [] : ['--map-auto', '--map-root-user'];
  const words = ['--pdeathsig=KILL', ...AS_ROOT, ...mapping];
  const probe = [
    'command -v zstd apt-config',
    'mount -t tmpfs none /mnt',
    'chown 1000:1000 /mnt',
    'bwrap --ro-bind / / --unshare-pid --proc /proc --dev /dev true',
  ].join(' && ');
  const works = await succeeds('setpriv', [...words, 'sh', '-c', probe], { cwd: '/' });
  return works ? ['setpriv', ...words] : null;
}
