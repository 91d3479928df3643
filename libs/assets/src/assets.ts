import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as z from 'zod';
import { locateFirecracker, type FirecrackerInstall } from './firecracker';
import {
  blockdBinary,
  cacheDir,
  checkoutRoot,
  isPackage,
  layersDirIn,
  PACKAGE_STAMP,
  setupCommand,
  type Environment,
} from './folders';
import { readJsonFile } from './json-file';

const blobFile = z.object({ path: z.string(), digest: z.string(), sizeBytes: z.number() });
export type BlobFile = z.infer<typeof blobFile>;

/** What set-up built or downloaded. Every path is absolute. */
export interface Assets {
  blockd: string;
  kernel: { path: string; version: string };
  initramfs: { path: string; digest: string };
  /** Its plain layers are in `dir`, and `blobs` are the same layers, compressed. */
  baseImage: { dir: string; blobs: BlobFile[] };
  /** Where the layers that recipes make are kept. */
  layersDir: string;
  firecracker: FirecrackerInstall | null;
  /** Why `firecracker` is null. */
  firecrackerAbsence: string | null;
}

const assetsManifestSchema = z.object({
  version: z.literal(1),
  kernel: z.object({ path: z.string(), version: z.string() }),
  initramfs: z.object({ path: z.string(), digest: z.string() }),
  baseImage: z.object({ dir: z.string(), blobs: z.array(blobFile) }),
  /** Set by an installation that brings its own, in place of the cache's. */
  layersDir: z.string().optional(),
  firecracker: z.object({ binary: z.string(), jailer: z.string(), version: z.string() }).nullable(),
  firecrackerAbsence: z.string().nullable(),
});

/** The content of dist/assets.json. It leaves out blockd, which moves with the checkout. */
export type AssetsManifest = z.infer<typeof assetsManifestSchema>;

export function assetsManifestPath(env: Environment = process.env): string {
  if (!isPackage()) return join(checkoutRoot(), 'dist/assets.json');
  const build = readFileSync(join(checkoutRoot(), PACKAGE_STAMP), 'utf8');
  return join(cacheDir(env), 'packages', `${build}.json`);
}

/** Set-up has not run, or something that it made is gone. */
export class SetupNeededError extends Error {
  override name = 'SetupNeededError';

  constructor(fault: string, options?: ErrorOptions) {
    super(`${fault}: run \`${setupCommand()}\``, options);
  }
}

/** Reads what set-up recorded. `OFFSHOOT_FIRECRACKER` replaces the Firecracker it names. */
export function loadAssets(
  env: Environment = process.env,
  manifestPath = assetsManifestPath(env),
): Assets {
  let manifest: AssetsManifest;
  try {
    manifest = readJsonFile(manifestPath, assetsManifestSchema);
  } catch (cause) {
    throw new SetupNeededError((cause as Error).message, { cause });
  }
  const { kernel, initramfs, baseImage } = manifest;
  const override = firecrackerOverride(env);
  const firecracker = override ?? manifest.firecracker;
  const blockd = blockdBinary();

  const missing = [
    blockd,
    kernel.path,
    initramfs.path,
    join(baseImage.dir, 'image.json'),
    ...baseImage.blobs.map(({ path }) => path),
    ...(firecracker ? [firecracker.binary, firecracker.jailer] : []),
  ].find((path) => !existsSync(path));
  if (missing) throw new SetupNeededError(`${missing} is missing`);

  const firecrackerAbsence = firecracker ? null : manifest.firecrackerAbsence;
  const layersDir = manifest.layersDir ?? layersDirIn(cacheDir(env));
  return { blockd, kernel, initramfs, baseImage, layersDir, firecracker, firecrackerAbsence };
}

/** The Firecracker that `OFFSHOOT_FIRECRACKER` names, or null if that is not set. */
export function firecrackerOverride(env: Environment = process.env): FirecrackerInstall | null {
  if (!env.OFFSHOOT_FIRECRACKER) return null;
  try {
    return locateFirecracker(env.OFFSHOOT_FIRECRACKER);
  } catch (cause) {
    throw new Error(`OFFSHOOT_FIRECRACKER is wrong: ${(cause as Error).message}`, { cause });
  }
}
