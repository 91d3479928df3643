import { statSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { contentKey, ensureArtifact, fileDigest } from './artifact';
import { cpioArchive, type CpioEntry } from './cpio';
import type { Kernel } from './kernel';
import { withProgress } from './progress';
import { run } from './run';

const FILE_NAME = 'initramfs.cpio';
const GUEST_MODULES = [
  'virtio_mmio',
  'virtio_blk',
  'virtio_net',
  'virtio_balloon',
  'vmw_vsock_virtio_transport',
];

/** Packs the agent, as /init, with the drivers that it loads in name order. */
export async function ensureInitramfs(
  cache: string,
  kernel: Kernel,
  agentPath: string,
): Promise<{ path: string; digest: string }> {
  const agent = await readFile(agentPath);
  const recipe = await readFile(new URL(import.meta.url));
  const dir = await ensureArtifact({
    dir: join(cache, 'initramfs', contentKey(recipe, kernel.version, agent)),
    build: (workDir) =>
      withProgress('packing the initramfs', async () => {
        const archive = cpioArchive([
          { type: 'directory', name: 'dev' },
          { type: 'character-device', name: 'dev/console', major: 5, minor: 1 },
          { type: 'file', name: 'init', permissions: 0o755, content: agent },
          { type: 'directory', name: 'modules' },
          ...(await moduleEntries(kernel)),
        ]);
        await writeFile(join(workDir, FILE_NAME), archive);
      }),
    check: (built) => statSync(join(built, FILE_NAME)),
  });
  const path = join(dir, FILE_NAME);
  return { path, digest: await fileDigest(path) };
}

async function moduleEntries(kernel: Kernel): Promise<CpioEntry[]> {
  const plan = await run('modprobe', [
    ...['--dirname', kernel.dir, '--set-version', kernel.version, '--config', '/dev/null'],
    ...['--show-depends', '--all', ...GUEST_MODULES],
  ]);
  // Each module follows those that it needs, so keeping first mentions keeps that order.
  const paths = new Set(plan.toString().match(/(?<=^insmod ).*\.ko(\.xz)?/gm));
  return Promise.all(
    [...paths].map(async (path, index) => ({
      type: 'file' as const,
      name: `modules/${String(index).padStart(2, '0')}-${basename(path, '.xz')}`,
      permissions: 0o644,
      content: path.endsWith('.xz') ? await run('xz', ['-dc', path]) : await readFile(path),
    })),
  );
}
