import { mkdir, rename, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import {
  assetsManifestPath,
  blockdBinary,
  cacheDir,
  checkoutRoot,
  firecrackerOverride,
  isPackage,
  layersDirIn,
  releaseBinary,
  succeeds,
  type AssetsManifest,
} from '@offshoot/assets';
import { virtualizationFlag } from '@offshoot/vmm';
import { ensureBaseImage } from './base-image';
import { ensureBundles } from './bundle';
import { compile } from './compile';
import { checkCondaProgram, ensureCondaProgram } from './conda';
import {
  cachedFirecracker,
  ensureFirecracker,
  FIRECRACKER_VERSION,
  OFFICIAL_RELEASES,
  type FirecrackerOutcome,
} from './firecracker';
import { ensureBlobs } from './image-blobs';
import { ensureInitramfs } from './initramfs';
import { ensureKernel } from './kernel';
import { QUIET, say, withProgress } from './progress';
import { ensureTemplates, wantedRecipes } from './templates';

async function obtainFirecracker(cache: string, retry: boolean): Promise<FirecrackerOutcome> {
  const needless = process.env.OFFSHOOT_FIRECRACKER
    ? 'OFFSHOOT_FIRECRACKER was set'
    : !retry && !virtualizationFlag() && 'this CPU cannot run it';
  if (needless) {
    const firecracker = cachedFirecracker(cache);
    const reason = `set-up did not download Firecracker, since ${needless}`;
    return { firecracker, firecrackerAbsence: firecracker ? null : reason };
  }
  let attempted = false;
  const outcome = await ensureFirecracker({
    cache,
    releasesUrl: process.env.OFFSHOOT_FIRECRACKER_RELEASES || OFFICIAL_RELEASES,
    retry,
    onDownload: (download) => {
      attempted = true;
      return withProgress(`downloading Firecracker v${FIRECRACKER_VERSION}`, download, QUIET);
    },
  });
  if (attempted && !outcome.firecracker) say(`${outcome.firecrackerAbsence}; going on with QEMU`);
  return outcome;
}

async function writeManifest(manifest: AssetsManifest): Promise<void> {
  const path = assetsManifestPath();
  await mkdir(dirname(path), { recursive: true });
  await writeFile(`${path}.new`, `${JSON.stringify(manifest, null, 2)}\n`);
  await rename(`${path}.new`, path);
}

async function main(): Promise<void> {
  // A wrong value is refused before minutes of building.
  firecrackerOverride();
  const forTests = process.argv.includes('--tests');
  if (forTests) checkCondaProgram('minio');
  // A test's stack reaches no package index.
  const needsInterpreter = forTests || process.argv.includes('--bench');
  const recipes = wantedRecipes(process.argv, needsInterpreter ? ['interpreter'] : []);
  const cache = cacheDir();

  const blockd = (isPackage() ? Promise.resolve() : compile()).then(blockdBinary);
  const kernel = ensureKernel(cache);
  const initramfs = Promise.all([kernel, blockd]).then(([fetched]) =>
    ensureInitramfs(cache, fetched, releaseBinary('guest-agent')),
  );
  const baseImage = ensureBaseImage(cache, blockd).then(async (dir) => ({
    dir,
    blobs: await ensureBlobs(cache, dir, await blockd),
  }));
  const templates = baseImage.then(async (image) =>
    ensureTemplates(recipes, {
      baseImage: image,
      blockd: await blockd,
      layersDir: layersDirIn(cache),
    }),
  );
  const firecracker = obtainFirecracker(cache, process.argv.includes('--firecracker'));
  const minio = forTests ? ensureCondaProgram('minio') : undefined;
  // One failure does not cut the others short: what they finish is kept for the next run.
  await Promise.allSettled([blockd, kernel, initramfs, baseImage, templates, firecracker, minio]);

  await blockd;
  const { path, version } = await kernel;
  const manifest: AssetsManifest = {
    version: 1,
    kernel: { path, version },
    initramfs: await initramfs,
    baseImage: await baseImage,
    ...(await firecracker),
  };
  if (!isPackage())
    await withProgress('bundling the services', () => ensureBundles(checkoutRoot()), QUIET);
  await writeManifest(manifest);
  await templates;
  await minio;
  if (process.argv.includes('--compose') && !(await succeeds('docker', ['compose', 'version']))) {
    await ensureCondaProgram('docker-compose');
  }
  if (process.argv.includes('--deploy')) {
    for (const name of ['etcd', 'kube-apiserver', 'kubectl'] as const)
      await ensureCondaProgram(name);
  }
}

try {
  await main();
} catch (error) {
  say((error as Error).message);
  process.exitCode = 1;
}
