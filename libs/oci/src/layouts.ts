import { describeBytes, hasCode, OffshootError } from '@offshoot/contracts';
import * as z from 'zod';
import { choose } from './choose';
import { collect, digestOf, peek, wrongSize } from './content';
import { compressionOf, MAGIC_BYTES } from './decompress';
import {
  imageConfig,
  imageIndex,
  MAX_CONFIG_BYTES,
  MAX_MANIFEST_BYTES,
  MEDIA_TYPES,
  type Descriptor,
} from './documents';
import type { ImageFile, ImageFiles } from './image-files';
import { parseJson, printable } from './json';
import { isImage, MAX_LAYERS, resolveImage, type ResolvedImage } from './resolve';

/** An image whose layers are at hand. Their sizes have been checked, and their digests have not. */
export interface StoredImage extends ResolvedImage {
  /** By digest. */
  layerFiles: Map<string, ImageFile>;
}

const NAME_ANNOTATIONS = ['io.containerd.image.name', 'org.opencontainers.image.ref.name'];

const savedImages = z.array(
  z.object({
    Config: z.string(),
    RepoTags: z.array(z.string()).nullish(),
    Layers: z.array(z.string()).max(MAX_LAYERS).nullish(),
  }),
);

/** Reads an OCI layout, or what `docker save` writes. `name` is for messages. */
export async function readStoredImage(
  files: ImageFiles,
  ref: string | undefined,
  name: string,
): Promise<StoredImage> {
  const [index, saved] = await Promise.all([files.find('index.json'), files.find('manifest.json')]);
  if (!index) {
    if (saved) return readSaved(files, saved, ref, name);
    throw new OffshootError(
      'invalid_image',
      `${name} is neither an OCI layout nor a saved image: it has no index.json or manifest.json`,
    );
  }
  try {
    return await readLayout(files, index, ref, name);
  } catch (error) {
    // Docker 25 and later write both, and the index may lack images, names or blobs.
    if (!saved || !hasCode(error, 'invalid_image', 'not_found')) throw error;
    return readSaved(files, saved, ref, name);
  }
}

async function need(files: ImageFiles, path: string, name: string): Promise<ImageFile> {
  const file = await files.find(path);
  if (!file) throw new OffshootError('invalid_image', `${name} lacks the file ${printable(path)}`);
  return file;
}

async function readLayout(
  files: ImageFiles,
  index: ImageFile,
  ref: string | undefined,
  name: string,
): Promise<StoredImage> {
  const what = `index.json of ${name}`;
  const { manifests } = parseJson(
    await collect(index.read(), MAX_MANIFEST_BYTES, what),
    imageIndex,
    what,
  );
  const choices = manifests.filter(isImage).map((descriptor) => ({
    ...descriptor,
    names: NAME_ANNOTATIONS.flatMap((key) => descriptor.annotations?.[key] || []),
  }));
  const chosen = choose(choices, ref, name, (several) => {
    const platforms = new Set(several.map(({ platform }) => JSON.stringify(platform)));
    return platforms.size > 1 && new Set(several.map(({ names }) => names[0])).size === 1;
  });

  const blob = ({ digest }: Descriptor) => need(files, `blobs/${digest.replace(':', '/')}`, name);
  async function* read(descriptor: Descriptor) {
    yield* (await blob(descriptor)).read();
  }
  const root = Buffer.from(JSON.stringify({ manifests: chosen }));
  const image = await resolveImage(root, { manifest: read, config: read }, name);
  const layerFiles = new Map<string, ImageFile>();
  for (const [position, layer] of image.layers.entries()) {
    const file = await blob(layer);
    if (file.sizeBytes !== layer.size)
      throw wrongSize(`layer ${position + 1} of ${name}`, file.sizeBytes, layer.size);
    layerFiles.set(layer.digest, file);
  }
  return { ...image, layerFiles };
}

/** This format has no manifest of an image, so one is made for it. */
async function readSaved(
  files: ImageFiles,
  list: ImageFile,
  ref: string | undefined,
  name: string,
): Promise<StoredImage> {
  const what = `manifest.json of ${name}`;
  const saved = parseJson(await collect(list.read(), MAX_MANIFEST_BYTES, what), savedImages, what);
  const choices = saved.map((image) => {
    const hex = /([0-9a-f]{64})(\.json)?$/.exec(image.Config)?.[1];
    return { ...image, digest: hex ? `sha256:${hex}` : image.Config, names: image.RepoTags ?? [] };
  });
  const [chosen] = choose(choices, ref, name);

  const whatConfig = `the configuration of ${name}`;
  const configFile = await need(files, chosen.Config, name);
  const config = await collect(configFile.read(), MAX_CONFIG_BYTES, whatConfig);
  const diffIds = parseJson(config, imageConfig, whatConfig).rootfs.diff_ids;
  const layerFiles = new Map<string, ImageFile>();
  const layers: Descriptor[] = [];
  for (const [position, path] of (chosen.Layers ?? []).entries()) {
    const file = await need(files, path, name);
    const digest = await digestOfLayer(file, diffIds[position]);
    layerFiles.set(digest, file);
    layers.push({ mediaType: MEDIA_TYPES.layer, digest, size: file.sizeBytes });
  }
  // A configuration is named by its digest, which is then checked like any other.
  const digest = /^sha256:[0-9a-f]{64}$/.test(chosen.digest) ? chosen.digest : digestOf(config);
  const manifest = {
    schemaVersion: 2,
    mediaType: MEDIA_TYPES.manifest,
    config: { mediaType: MEDIA_TYPES.config, digest, size: config.length },
    layers,
  };
  const read = () => configFile.read();
  const image = await resolveImage(
    Buffer.from(JSON.stringify(manifest)),
    { manifest: read, config: read },
    name,
  );
  return { ...image, layerFiles };
}

/** A plain layer's digest should be its diffId, so only a compressed one is read for it. */
async function digestOfLayer(file: ImageFile, diffId: string | undefined): Promise<string> {
  const { head, all } = await peek(file.read(), MAGIC_BYTES);
  if (diffId && !compressionOf(head)) {
    await all.return?.();
    return diffId;
  }
  return (await describeBytes(all)).digest;
}
