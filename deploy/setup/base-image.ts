import { open, readFile, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import {
  archiveAccess,
  checkoutRoot,
  contentKey,
  DEBIAN_SUITE,
  ensureArtifact,
  fileDigest,
  readImageDir,
  recipeKey,
  run,
  shellWord,
  succeeds,
  type ImageManifest,
} from '@offshoot/assets';
import { importLayer } from '@offshoot/block-client';
import { BASE_TREE } from '@offshoot/recipes';
import { withProgress } from './progress';
import { requireSudo } from './sudo';

const LAYER_FILE = 'layer.lsmt';
const IMAGE = {
  version: 1,
  name: 'base',
  sizeBytes: 8 * 1024 ** 3,
  config: { user: 'user', cwd: '/home/user', env: { LANG: 'C.UTF-8' } },
} as const;

/** Builds the `base` image. Only its last step needs blockd, which may still be compiling. */
export async function ensureBaseImage(cache: string, blockd: Promise<string>): Promise<string> {
  const recipe = join(checkoutRoot(), 'deploy/templates/base');
  const key = contentKey(await recipeKey(recipe), DEBIAN_SUITE, JSON.stringify(IMAGE));
  return ensureArtifact({
    dir: join(cache, 'base', key),
    check: readImageDir,
    build: (workDir) =>
      withProgress('building the base image', async () => {
        const archive = join(workDir, 'root.tar');
        const disk = join(workDir, 'disk.raw');
        const layer = join(workDir, LAYER_FILE);
        await bootstrap(recipe, archive);
        const script = join(recipe, 'make-disk.sh');
        const args = [archive, disk, `${IMAGE.sizeBytes}`, join(workDir, BASE_TREE)];
        await run(...fewFiles(['fakeroot', 'sh', script, ...args]));
        await rm(archive);
        await importLayer(await blockd, disk, layer);
        await rm(disk);
        await writeManifest(workDir, layer);
      }),
  });
}

async function bootstrap(recipe: string, archive: string): Promise<void> {
  const packages = await recipeLines(join(recipe, 'packages.txt'));
  const dpkgOptions = await recipeLines(join(recipe, 'dpkg.cfg'));
  const customize = await readFile(join(recipe, 'customize.sh'), 'utf8');
  const { args, env } = await archiveAccess();
  // In a user namespace mmdebstrap may be unable to read the checkout or write to the cache,
  // so the recipe goes in as arguments and the result comes out on stdout.
  const command = fewFiles([
    ...(await privilegedMmdebstrap()),
    ...args,
    '--variant=apt',
    `--include=${packages.join(',')}`,
    ...dpkgOptions.map((option) => `--dpkgopt=${option}`),
    `--customize-hook=chroot "$1" env -i PATH=/usr/sbin:/usr/bin sh -c ${shellWord(customize)}`,
    '--format=tar',
    DEBIAN_SUITE,
    '-',
  ]);
  const output = await open(archive, 'w');
  try {
    await run(...command, { cwd: '/', env, stdoutFd: output.fd });
  } finally {
    await output.close();
  }
}

/** Installing packages takes a chroot: as root, in a user namespace, or failing those by sudo. */
async function privilegedMmdebstrap(): Promise<string[]> {
  if (process.getuid?.() === 0) return ['mmdebstrap', '--mode=root'];
  const probe = ['--unshare-helper', 'unshare', '--mount', 'mount', '-t', 'tmpfs', 'none', '/tmp'];
  if (await succeeds('mmdebstrap', probe, { cwd: '/' })) return ['mmdebstrap', '--mode=unshare'];

  requireSudo('to run mmdebstrap: the base image is installed in a chroot');
  return ['sudo', '--preserve-env=http_proxy', 'mmdebstrap', '--mode=root'];
}

/** Node raises the limit on open files, and fakeroot and apt close every number up to it. */
function fewFiles(command: string[]): [string, string[]] {
  return ['prlimit', ['--nofile=1024:', ...command]];
}

async function recipeLines(path: string): Promise<string[]> {
  const lines = (await readFile(path, 'utf8')).split('\n').map((line) => line.trim());
  return lines.filter((line) => line !== '' && !line.startsWith('#'));
}

async function writeManifest(dir: string, layer: string): Promise<void> {
  const manifest: ImageManifest = {
    ...IMAGE,
    layers: [
      {
        file: LAYER_FILE,
        digest: await fileDigest(layer),
        fileBytes: (await stat(layer)).size,
        sumsDigest: await fileDigest(`${layer}.sums`),
      },
    ],
  };
  await writeFile(join(dir, 'image.json'), `${JSON.stringify(manifest, null, 2)}\n`);
}
