// Gathers what set-up built into target/image, which is /opt/offshoot in the product's image.
import { chmod, cp, readdir, rm, writeFile } from 'node:fs/promises';
import { basename, join, relative } from 'node:path';
import { checkoutRoot, loadAssets, type AssetsManifest } from '@offshoot/assets';
import { Assembler, BASE_TREE, loadRecipes, SHIPPED_FILES } from '@offshoot/recipes';

const IN_IMAGE = '/opt/offshoot';
const root = checkoutRoot();
const staged = join(root, 'target/image');

/** Copies a file or a folder, and returns its path in the image. */
async function take(from: string, to = relative(root, from)): Promise<string> {
  // The image assembles no template, which is all that the files of `base` are for.
  const filter = (path: string) => basename(path) !== BASE_TREE;
  await cp(from, join(staged, to), { recursive: true, dereference: true, filter });
  return join(IN_IMAGE, to);
}

async function takeAll(folder: string, suffix: string): Promise<void> {
  for (const name of await readdir(join(root, folder))) {
    if (name.endsWith(suffix)) await take(join(root, folder, name));
  }
}

const assets = loadAssets();
const { blockd, kernel, initramfs, baseImage, firecracker, firecrackerAbsence } = assets;
await rm(staged, { recursive: true, force: true });
// The programs know their checkout by its first two files.
for (const name of ['package.json', 'Cargo.toml', 'bin', 'deploy/templates'])
  await take(join(root, name));
await take(blockd);
await takeAll('dist', '.js');
await take(join(root, 'dist/console'));
await takeAll('deploy/docker', '.sh');

const asset = (path: string, name = basename(path)) => take(path, join('assets', name));
const assembler = new Assembler(assets);
const assembled = loadRecipes(process.env.OFFSHOOT_RECIPES || undefined).flatMap(
  (recipe) => assembler.cached(recipe) ?? [],
);
for (const dir of new Set(assembled.map((layer) => layer.dir))) {
  for (const name of SHIPPED_FILES)
    await asset(join(dir, name), join('templates', basename(dir), name));
}

const manifest: AssetsManifest = {
  version: 1,
  kernel: { ...kernel, path: await asset(kernel.path) },
  initramfs: { ...initramfs, path: await asset(initramfs.path) },
  baseImage: {
    dir: await asset(baseImage.dir, 'base'),
    blobs: await Promise.all(
      baseImage.blobs.map(async (blob, index) => ({
        ...blob,
        path: await asset(blob.path, `base-${index}.zfile`),
      })),
    ),
  },
  layersDir: join(IN_IMAGE, 'assets/templates'),
  firecracker: firecracker && {
    ...firecracker,
    binary: await asset(firecracker.binary, 'firecracker'),
    jailer: await asset(firecracker.jailer, 'jailer'),
  },
  firecrackerAbsence,
};
await writeFile(join(staged, 'dist/assets.json'), `${JSON.stringify(manifest, null, 2)}\n`);

// Most services are not root, and the checkout's files may be their owner's alone.
for (const name of ['.', ...(await readdir(staged, { recursive: true }))]) {
  await chmod(join(staged, name), 0o755);
}
