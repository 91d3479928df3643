import { readdirSync, statSync } from 'node:fs';
import { mkdir, readdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import {
  archiveAccess,
  checkoutRoot,
  DEBIAN_SUITE,
  ensureArtifact,
  recipeKey,
  run,
  shellWord,
} from '@offshoot/assets';
import { kernelPayload } from './bzimage';
import { withProgress } from './progress';

export interface Kernel {
  /** Holds `vmlinux` and `lib/modules/VERSION`, so `modprobe --dirname` works on it. */
  dir: string;
  path: string;
  version: string;
}

/** Fetches Debian's cloud kernel into the cache, without installing it. */
export async function ensureKernel(cache: string): Promise<Kernel> {
  const recipe = join(checkoutRoot(), 'deploy/templates/kernel');
  const dir = await ensureArtifact({
    dir: join(cache, 'kernel', await recipeKey(recipe)),
    build: (workDir) => withProgress('fetching the guest kernel', () => build(recipe, workDir)),
    check: describe,
  });
  return describe(dir);
}

function describe(dir: string): Kernel {
  const path = join(dir, 'vmlinux');
  const [version] = readdirSync(join(dir, 'lib/modules'));
  if (!version || !statSync(path).isFile()) throw new Error(`${dir} holds no kernel`);
  return { dir, path, version };
}

async function build(recipe: string, workDir: string): Promise<void> {
  const scratch = join(workDir, 'scratch');
  await mkdir(scratch);
  const { args, env } = await archiveAccess();
  // With nothing to install, mmdebstrap only sets up apt for Debian 12, which needs no privilege.
  await run(
    'mmdebstrap',
    [
      ...args,
      '--mode=chrootless',
      '--skip=check/chrootless',
      '--variant=extract',
      '--aptopt=APT::Sandbox::User "root"',
      `--extract-hook=cd ${shellWord(scratch)} && sh ${shellWord(join(recipe, 'download.sh'))}`,
      '--format=null',
      DEBIAN_SUITE,
    ],
    { env },
  );
  const deb = (await readdir(scratch)).find((name) => name.endsWith('.deb'));
  if (!deb) throw new Error('apt downloaded no package');
  await run('dpkg-deb', ['--extract', deb, '.'], { cwd: scratch });

  const image = (await readdir(join(scratch, 'boot'))).find((name) => name.startsWith('vmlinuz-'));
  if (!image) throw new Error(`${deb} holds no kernel`);
  const { compression, data } = kernelPayload(await readFile(join(scratch, 'boot', image)));
  await writeFile(join(workDir, 'vmlinux'), await run(compression, ['-dc'], { input: data }));

  await rename(join(scratch, 'lib'), join(workDir, 'lib'));
  await run('depmod', ['--basedir', workDir, image.slice('vmlinuz-'.length)]);
  await rm(scratch, { recursive: true });
}
