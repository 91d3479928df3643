import { statSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { contentKey, ensureArtifact, fileDigest, isPackage } from '@offshoot/assets';
import { cpioArchive } from './cpio';
import type { Kernel } from './kernel';
import { bootModules, onDemandModules } from './modules';
import { withProgress } from './progress';

const FILE_NAME = 'initramfs.cpio';

/** Packs the agent, as /init, with the kernel's modules. */
export async function ensureInitramfs(
  cache: string,
  kernel: Kernel,
  agentPath: string,
): Promise<{ path: string; digest: string }> {
  const agent = await readFile(agentPath);
  const sources = isPackage() ? [import.meta.url] : ['initramfs.ts', 'modules.ts'];
  const recipe = await Promise.all(sources.map((name) => readFile(new URL(name, import.meta.url))));
  const dir = await ensureArtifact({
    dir: join(cache, 'initramfs', contentKey(...recipe, kernel.version, agent)),
    build: (workDir) =>
      withProgress('packing the initramfs', async () => {
        const archive = cpioArchive([
          { type: 'directory', name: 'dev' },
          { type: 'character-device', name: 'dev/console', major: 5, minor: 1 },
          { type: 'file', name: 'init', permissions: 0o755, content: agent },
          ...(await bootModules(kernel, join(workDir, 'module.ko'))),
          ...(await onDemandModules(kernel, join(workDir, 'scratch'))),
        ]);
        await writeFile(join(workDir, FILE_NAME), archive);
      }),
    check: (built) => statSync(join(built, FILE_NAME)),
  });
  const path = join(dir, FILE_NAME);
  return { path, digest: await fileDigest(path) };
}
