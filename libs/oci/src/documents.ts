import { digest, OffshootError } from '@offshoot/contracts';
import * as z from 'zod';
import { parseJson, printable } from './json';

export const MAX_MANIFEST_BYTES = 4 * 1024 * 1024;
export const MAX_CONFIG_BYTES = 8 * 1024 * 1024;

export const MEDIA_TYPES = {
  index: 'application/vnd.oci.image.index.v1+json',
  manifest: 'application/vnd.oci.image.manifest.v1+json',
  config: 'application/vnd.oci.image.config.v1+json',
  layer: 'application/vnd.oci.image.layer.v1.tar',
  dockerList: 'application/vnd.docker.distribution.manifest.list.v2+json',
  dockerManifest: 'application/vnd.docker.distribution.manifest.v2+json',
  dockerConfig: 'application/vnd.docker.container.image.v1+json',
} as const;

// Go writes `null` for an empty list or map, so whatever is optional may also be null.
const text = z.string().nullish();
const list = <T extends z.ZodType>(item: T) =>
  z
    .array(item)
    .nullish()
    .transform((items) => items ?? []);

const platform = z.object({ os: text, architecture: text, variant: text });
export type Platform = z.infer<typeof platform>;

const descriptor = z.object({
  mediaType: text,
  artifactType: text,
  digest,
  size: z.int().nonnegative(),
  annotations: z.record(z.string(), z.string()).nullish(),
  platform: platform.nullish(),
});
export type Descriptor = z.infer<typeof descriptor>;

export const imageIndex = z.object({ manifests: list(descriptor) });
export type ImageIndex = z.infer<typeof imageIndex>;

const imageManifest = z.object({
  artifactType: text,
  config: descriptor,
  layers: list(descriptor),
});
export type ImageManifest = z.infer<typeof imageManifest>;

const word = z.string().refine((value) => !value.includes('\0'), 'must not hold a NUL character');
/** Docker reads a lone string as a list of one. */
const words = z.preprocess((value) => (typeof value === 'string' ? [value] : value), list(word));

export const imageConfig = platform.extend({
  config: z
    .object({
      Env: list(word),
      User: word.nullish(),
      WorkingDir: word.nullish(),
      Entrypoint: words,
      Cmd: words,
      Shell: words,
      OnBuild: list(z.string()),
      Labels: z.record(z.string(), text).nullish(),
      ExposedPorts: z.record(z.string(), z.unknown()).nullish(),
    })
    .partial()
    .nullish(),
  rootfs: z.object({ diff_ids: list(digest) }),
});
export type ImageConfig = z.infer<typeof imageConfig>;

/** Tells an index from a manifest by its fields, since the media type is optional. */
export function parseManifest(bytes: Buffer, what: string): ImageIndex | ImageManifest {
  const outline = parseJson(bytes, z.looseObject({ mediaType: text }), what);
  const refuse = (why: string) => new OffshootError('invalid_image', `${what} ${why}`);
  if (outline.schemaVersion === 1) {
    throw refuse("is in Docker's retired schema 1; push the image again with a current tool");
  }
  if ('manifests' in outline) {
    // Two tools could each see another image in it, under one digest.
    if (outline.layers) throw refuse('is both an index and a manifest');
    return parseJson(bytes, imageIndex, what);
  }
  if ('config' in outline) return parseJson(bytes, imageManifest, what);
  throw refuse(
    `describes no image${outline.mediaType ? `, but ${printable(outline.mediaType)}` : ''}`,
  );
}
