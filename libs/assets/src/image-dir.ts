import { existsSync, statSync } from 'node:fs';
import { join } from 'node:path';
import * as z from 'zod';
import { readJsonFile } from './json-file';

const digest = z.string().regex(/^sha256:[0-9a-f]{64}$/);

/** `image.json`: an image as a folder of disk layers, lowest first, each with its `.sums`. */
export const imageManifestSchema = z.strictObject({
  version: z.literal(1),
  name: z.string().min(1),
  /** The size of the disk that the guest sees. */
  sizeBytes: z.int().positive(),
  config: z.strictObject({
    user: z.string().min(1),
    cwd: z.string().startsWith('/'),
    env: z.record(z.string(), z.string()),
  }),
  layers: z
    .array(
      z.strictObject({
        /** A plain name in the image's folder. */
        file: z.string().regex(/^\w[\w.-]*$/),
        digest,
        fileBytes: z.int().positive(),
        sumsDigest: digest,
      }),
    )
    .min(1),
});

export type ImageManifest = z.infer<typeof imageManifestSchema>;

/** Reads an image's manifest, and checks that its files are there and of the stated sizes. */
export function readImageDir(dir: string): ImageManifest {
  const manifest = readJsonFile(join(dir, 'image.json'), imageManifestSchema);
  for (const layer of manifest.layers) {
    const path = join(dir, layer.file);
    const missing = [path, `${path}.sums`].find((file) => !existsSync(file));
    if (missing) throw new Error(`${missing} is missing`);
    const { size } = statSync(path);
    if (size !== layer.fileBytes) {
      throw new Error(`${path} has ${size} bytes, but image.json says ${layer.fileBytes}`);
    }
  }
  return manifest;
}
