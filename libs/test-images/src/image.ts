import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { gzipSync } from 'node:zlib';
import { tarOf, type Entry } from './tar';

export interface Blob {
  mediaType: string;
  digest: string;
  data: Buffer;
  annotations?: Record<string, string>;
}

export interface Layer extends Blob {
  diffId: string;
}

export interface TestImage {
  manifest: Blob;
  config: Blob;
  layers: Layer[];
}

export interface TestIndex {
  manifest: Blob;
  members: (TestImage | TestIndex)[];
}

export interface ImageOptions {
  /** Lowest first. A list of entries becomes a gzip layer. */
  layers: (Entry[] | Layer)[];
  /** As in an image's configuration: `Env`, `User`, `WorkingDir`, `Cmd` and so on. */
  config?: Record<string, unknown>;
  architecture?: string;
  os?: string;
}

export const digestOf = (data: Buffer): string =>
  `sha256:${createHash('sha256').update(data).digest('hex')}`;

export function jsonBlob(mediaType: string, value: unknown): Blob {
  const data = Buffer.from(JSON.stringify(value));
  return { mediaType, digest: digestOf(data), data };
}

export function descriptorOf({ mediaType, digest, data, annotations }: Blob): object {
  return { mediaType, digest, size: data.length, annotations };
}

const COMPRESSORS = {
  gzip: (tar: Buffer) => gzipSync(tar, { level: 1 }),
  zstd: (tar: Buffer) => execFileSync('zstd', ['-1', '-c'], { input: tar, maxBuffer: 2 ** 30 }),
  plain: (tar: Buffer) => tar,
};

export function makeLayer(
  content: Entry[] | Buffer,
  compression: keyof typeof COMPRESSORS = 'gzip',
): Layer {
  const tar = Buffer.isBuffer(content) ? content : tarOf(content);
  const data = COMPRESSORS[compression](tar);
  const suffix = compression === 'plain' ? '' : `+${compression}`;
  const mediaType = `application/vnd.oci.image.layer.v1.tar${suffix}`;
  return { mediaType, digest: digestOf(data), data, diffId: digestOf(tar) };
}

/** Describes the bytes of an overlaybd layer as that project's converter does. */
export function overlaybdLayer(data: Buffer): Layer {
  const layer = makeLayer(data, 'plain');
  const annotations = {
    'containerd.io/snapshot/overlaybd/version': '0.1.0',
    'containerd.io/snapshot/overlaybd/blob-digest': layer.digest,
    'containerd.io/snapshot/overlaybd/blob-size': `${data.length}`,
  };
  return { ...layer, annotations };
}

/** The same options give the same digests. */
export function makeImage(options: ImageOptions): TestImage {
  const layers = options.layers.map((layer) => (Array.isArray(layer) ? makeLayer(layer) : layer));
  const config = jsonBlob('application/vnd.oci.image.config.v1+json', {
    architecture: options.architecture ?? 'amd64',
    os: options.os ?? 'linux',
    config: { Env: ['PATH=/usr/local/bin:/usr/bin:/bin'], ...options.config },
    rootfs: { type: 'layers', diff_ids: layers.map(({ diffId }) => diffId) },
  });
  const mediaType = 'application/vnd.oci.image.manifest.v1+json';
  const manifest = jsonBlob(mediaType, {
    schemaVersion: 2,
    mediaType,
    config: descriptorOf(config),
    layers: layers.map(descriptorOf),
  });
  return { manifest, config, layers };
}

/** A platform is like `linux/arm64/v8`. */
export function makeIndex(members: [platform: string | null, TestImage | TestIndex][]): TestIndex {
  const mediaType = 'application/vnd.oci.image.index.v1+json';
  const manifests = members.map(([platform, { manifest }]) => {
    const [os, architecture, variant] = platform?.split('/') ?? [];
    return { ...descriptorOf(manifest), platform: os && { os, architecture, variant } };
  });
  return {
    manifest: jsonBlob(mediaType, { schemaVersion: 2, mediaType, manifests }),
    members: members.map(([, member]) => member),
  };
}

/** Each blob comes before the manifest that names it. */
export function blobsOf(image: TestImage | TestIndex): Blob[] {
  const parts =
    'members' in image ? image.members.flatMap(blobsOf) : [...image.layers, image.config];
  return [...parts, image.manifest];
}
