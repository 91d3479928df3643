import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { blobsOf, descriptorOf, type TestImage, type TestIndex } from './image';
import { tarOf, type Entry } from './tar';

const hex = (digest: string) => digest.slice('sha256:'.length);

/** The files of an OCI layout that holds these images under these names. */
export function layoutEntries(images: Record<string, TestImage | TestIndex>): Entry[] {
  const manifests = Object.entries(images).map(([name, { manifest }]) =>
    descriptorOf({ ...manifest, annotations: { 'org.opencontainers.image.ref.name': name } }),
  );
  const blobs = new Map(
    Object.values(images)
      .flatMap(blobsOf)
      .map(({ digest, data }) => [digest, data]),
  );
  return [
    ...[...blobs].map(([digest, data]) => ({ path: `blobs/sha256/${hex(digest)}`, data })),
    { path: 'index.json', data: JSON.stringify({ schemaVersion: 2, manifests }) },
    { path: 'oci-layout', data: JSON.stringify({ imageLayoutVersion: '1.0.0' }) },
  ];
}

/** Returns the source to pull, `oci:DIR`. */
export function writeLayout(dir: string, images: Record<string, TestImage | TestIndex>): string {
  for (const { path, data = '' } of layoutEntries(images)) {
    const file = join(dir, path.toString());
    mkdirSync(dirname(file), { recursive: true });
    writeFileSync(file, data);
  }
  return `oci:${dir}`;
}

/** What `docker save` wrote before Docker 25: plain layers, of which a repeated one is a symlink. */
export function dockerArchive(images: Record<string, TestImage>): Buffer {
  const entries: Entry[] = [];
  const firstPaths = new Map<string, string>();
  const manifest = Object.entries(images).map(([tag, { config, layers }], imageIndex) => {
    const Config = `${hex(config.digest)}.json`;
    entries.push({ path: Config, data: config.data });
    const Layers = layers.map(({ diffId, data, mediaType }, index) => {
      const path = `${imageIndex}-${index}/layer.tar`;
      const first = firstPaths.get(diffId);
      if (first) entries.push({ path, type: 'symlink', target: `../${first}` });
      else entries.push({ path, data: mediaType.endsWith('gzip') ? gunzipSync(data) : data });
      firstPaths.set(diffId, first ?? path);
      return path;
    });
    return { Config, RepoTags: [tag], Layers };
  });
  return tarOf([...entries, { path: 'manifest.json', data: JSON.stringify(manifest) }]);
}
