import { OffshootError } from '@offshoot/contracts';
import { collect, digestOf, verified, type Bytes } from './content';
import {
  imageConfig,
  MAX_CONFIG_BYTES,
  MAX_MANIFEST_BYTES,
  MEDIA_TYPES,
  parseManifest,
  type Descriptor,
  type ImageConfig,
  type ImageManifest,
  type Platform,
} from './documents';
import { parseJson, printable } from './json';

export const MAX_LAYERS = 255;
/** Nested indexes and members with no stated platform each cost a fetch. */
const MAX_MANIFESTS_READ = 32;
const MAX_PLATFORMS_SHOWN = 20;

const MANIFEST_TYPES: string[] = [
  MEDIA_TYPES.index,
  MEDIA_TYPES.manifest,
  MEDIA_TYPES.dockerList,
  MEDIA_TYPES.dockerManifest,
];
const CONFIG_TYPES: string[] = [
  MEDIA_TYPES.config,
  MEDIA_TYPES.dockerConfig,
  'application/octet-stream',
];
const LAYER_TYPE =
  /^application\/vnd\.(oci\.image\.layer\.v1|docker\.image\.rootfs\.diff)\.tar([+.](gzip|zstd))?$/;
const RUNNABLE_ARTIFACTS = [...CONFIG_TYPES, 'application/vnd.containerd.overlaybd.native.v1+json'];

/** Where an image's documents are. What it gives is checked here. */
export interface Documents {
  manifest(descriptor: Descriptor): Bytes;
  config(descriptor: Descriptor): Bytes;
}

export interface Layer extends Descriptor {
  /** The digest of its uncompressed bytes, as the configuration claims. */
  diffId: string;
}

export interface ResolvedImage {
  manifest: { digest: string; bytes: Buffer };
  config: { digest: string; bytes: Buffer; value: ImageConfig };
  /** Lowest first. */
  layers: Layer[];
}

const invalid = (message: string) => new OffshootError('invalid_image', message);

/** False for the attestations, signatures and other artifacts that share an index with images. */
export function isImage({ mediaType, artifactType, annotations, platform }: Descriptor): boolean {
  return (
    (!mediaType || MANIFEST_TYPES.includes(mediaType)) &&
    (!artifactType || RUNNABLE_ARTIFACTS.includes(artifactType)) &&
    !annotations?.['vnd.docker.reference.type'] &&
    platform?.os !== 'unknown'
  );
}

/** As in Docker, a platform that is not stated fits. */
const fits = ({ os, architecture }: Platform) =>
  (os || 'linux') === 'linux' && ['amd64', 'x86_64', 'x86-64'].includes(architecture || 'amd64');

const nameOf = ({ os, architecture, variant }: Platform) =>
  printable([os || 'linux', architecture, variant].filter(Boolean).join('/'), 60);

/** The baseline CPU first, since it runs on every node, and members of no stated platform last. */
const rank = ({ platform }: Descriptor) =>
  platform ? Number(/^v(\d)$/.exec(platform.variant || 'v1')?.[1] ?? 10) : 11;

async function read(
  open: () => Bytes,
  descriptor: Descriptor,
  maxBytes: number,
  what: string,
): Promise<Buffer> {
  if (descriptor.size > maxBytes) {
    throw new OffshootError('too_large', `${what} is larger than ${maxBytes} bytes`);
  }
  return collect(verified(open(), descriptor, what), maxBytes, what);
}

/** Finds the linux/amd64 image under `root`, a manifest or an index. `name` is for messages. */
export async function resolveImage(
  root: Buffer,
  documents: Documents,
  name: string,
): Promise<ResolvedImage> {
  const others = new Set<string>();
  let manifestsRead = 0;

  async function search(bytes: Buffer): Promise<ResolvedImage | undefined> {
    const what = `the manifest of ${name}`;
    const document = parseManifest(bytes, what);
    if ('layers' in document) return readImage(bytes, document);
    for (const member of document.manifests.filter(isImage).sort((a, b) => rank(a) - rank(b))) {
      if (member.platform && !fits(member.platform)) {
        others.add(nameOf(member.platform));
        continue;
      }
      if (++manifestsRead > MAX_MANIFESTS_READ) {
        throw invalid(
          `${name} has no linux/amd64 image in its first ${MAX_MANIFESTS_READ} manifests`,
        );
      }
      const found = await search(
        await read(() => documents.manifest(member), member, MAX_MANIFEST_BYTES, what),
      );
      if (found) return found;
    }
    return undefined;
  }

  async function readImage(
    bytes: Buffer,
    manifest: ImageManifest,
  ): Promise<ResolvedImage | undefined> {
    const { mediaType, digest } = manifest.config;
    if (mediaType && !CONFIG_TYPES.includes(mediaType)) {
      throw invalid(
        `${name} is not a container image, but ${printable(manifest.artifactType || mediaType)}`,
      );
    }
    const what = `the configuration of ${name}`;
    const configBytes = await read(
      () => documents.config(manifest.config),
      manifest.config,
      MAX_CONFIG_BYTES,
      what,
    );
    const value = parseJson(configBytes, imageConfig, what);
    if (!fits(value)) {
      others.add(nameOf(value));
      return undefined;
    }
    return {
      manifest: { digest: digestOf(bytes), bytes },
      config: { digest, bytes: configBytes, value },
      layers: layersOf(manifest.layers, value.rootfs.diff_ids, name),
    };
  }

  const image = await search(root);
  if (image) return image;
  if (others.size === 0) throw invalid(`${name} holds no container image`);
  const found = [...others].slice(0, MAX_PLATFORMS_SHOWN).join(', ');
  throw invalid(`${name} is for ${found}, and sandboxes need linux/amd64`);
}

function layersOf(descriptors: Descriptor[], diffIds: string[], name: string): Layer[] {
  if (descriptors.length > MAX_LAYERS) {
    throw new OffshootError(
      'too_large',
      `${name} has ${descriptors.length} layers, and the most is ${MAX_LAYERS}`,
    );
  }
  for (const [index, { mediaType }] of descriptors.entries()) {
    if (!mediaType || LAYER_TYPE.test(mediaType)) continue;
    const kind = /encrypted/.test(mediaType)
      ? 'is encrypted'
      : /foreign|nondistributable/.test(mediaType)
        ? 'is a foreign layer, which lies outside its registry'
        : 'is not a filesystem layer';
    throw invalid(`layer ${index + 1} of ${name} ${kind} (${printable(mediaType)})`);
  }
  if (descriptors.length !== diffIds.length) {
    throw invalid(
      `${name} has ${descriptors.length} layers in its manifest, and ${diffIds.length} in its configuration`,
    );
  }
  return descriptors.map((descriptor, index) => ({ ...descriptor, diffId: diffIds[index] ?? '' }));
}
