import { readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import {
  digestOf,
  dockerArchive,
  layoutEntries,
  makeImage,
  makeIndex,
  makeLayer,
  tarOf,
  writeLayout,
  type Entry,
} from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { archiveFiles } from './image-files';
import { readLocalImage } from './local-image';

const base = makeLayer([{ path: 'base', data: 'shared' }]);
const one = makeImage({ layers: [base, [{ path: 'one' }], base] });
const two = makeImage({ layers: [base, [{ path: 'two' }]] });

/** The digest of the configuration, after checking every blob against its own. */
async function read(source: string): Promise<string> {
  const image = await readLocalImage(source);
  try {
    const blobs = new Map<string, Buffer>();
    for (const blob of image.blobs) {
      const data = await buffer(blob.open());
      expect([digestOf(data), data.length]).toEqual([blob.digest, blob.sizeBytes]);
      blobs.set(blob.digest, data);
    }
    const { config, layers } = JSON.parse(blobs.get(image.manifest)!.toString());
    const named = [image.manifest, config.digest, ...layers.map(({ digest }: any) => digest)];
    expect(image.blobs.map(({ digest }) => digest)).toEqual([...new Set(named)]);
    return config.digest;
  } finally {
    await image.close();
  }
}

function archive(bytes: Buffer, name = 'image.tar'): string {
  const path = join(scratchDir(onTestFinished), name);
  writeFileSync(path, bytes);
  return `docker-archive:${path}`;
}

/** A `docker save` of `one`, whose layers are where `Layers` says. */
const saved = (Layers: string[], files: Entry[]) =>
  tarOf([
    ...files,
    { path: 'config', data: one.config.data },
    {
      path: './manifest.json',
      data: JSON.stringify([{ Config: 'config', RepoTags: null, Layers }]),
    },
  ]);

test('picks among the images of a layout whose path holds a colon', async () => {
  const arm = makeImage({ layers: [], architecture: 'arm64' });
  const index = makeIndex([
    ['linux/arm64', arm],
    ['linux/amd64', two],
  ]);
  const source = writeLayout(join(scratchDir(onTestFinished), 'a:b'), {
    v1: one,
    'team/app:2': index,
  });
  expect(await read(`${source}:v1`)).toBe(one.config.digest);
  expect(await read(`${source}:${one.manifest.digest}`)).toBe(one.config.digest);
  expect(await read(`${source}:team/app:2`)).toBe(two.config.digest);
  await expect(read(source)).rejects.toThrow(
    /holds several images; add ":" and one of v1, team\/app:2$/,
  );
  await expect(read(`${source}:v3`)).rejects.toThrow(/has no image "v3"; it has v1, team\/app:2$/);
});

test('two names of one image, or the platforms of one, need no choice', async () => {
  const dir = scratchDir(onTestFinished);
  expect(await read(writeLayout(dir, { a: one, b: one }))).toBe(one.config.digest);
  const index = makeIndex([
    ['linux/arm64', one],
    ['linux/amd64', two],
  ]);
  writeLayout(dir, { index });
  writeFileSync(join(dir, 'index.json'), `\ufeff${index.manifest.data}\r\n`);
  expect(await read(`oci:${dir}`)).toBe(two.config.digest);
});

test('names what a damaged layout lacks', async () => {
  const dir = scratchDir(onTestFinished);
  await expect(read(`oci:${dir}/absent:v1`)).rejects.toMatchObject({ code: 'not_found' });
  await expect(read(`oci:${dir}`)).rejects.toThrow(/has no index.json/);
  const source = writeLayout(dir, { two });
  const file = (digest: string) => join(dir, 'blobs', digest.replace(':', '/'));
  truncateSync(file(base.digest), 10);
  await expect(read(source)).rejects.toThrow(/layer 1 of .* is truncated: it has 10 bytes/);
  rmSync(file(base.digest));
  await expect(read(source)).rejects.toThrow(/lacks the file blobs\/sha256/);
  writeFileSync(file(two.config.digest), readFileSync(file(two.config.digest)).reverse());
  await expect(read(source)).rejects.toThrow(/the configuration of .* has the digest/);
});

test('reads what `docker save` wrote, with linked layers and gzipped too', async () => {
  const bytes = dockerArchive({ 'app:1': one, 'a.example/team/app:2': two });
  for (const source of [archive(bytes, '12:30.tar'), archive(gzipSync(bytes))]) {
    expect(await read(`${source}:docker.io/library/app:1`)).toBe(one.config.digest);
    expect(await read(`${source}:2`)).toBe(two.config.digest);
    await expect(read(source)).rejects.toThrow(/one of app:1, a.example\/team\/app:2$/);
  }
  await expect(read(archive(bytes.subarray(0, 3000)))).rejects.toThrow(/truncated/);
});

test('reads compressed and hard-linked layers, and follows no link out of the archive', async () => {
  const files: Entry[] = [
    { path: 'a.tar.gz', data: base.data },
    { path: 'b.tar.gz', data: one.layers[1]!.data },
    { path: 'x/hard', type: 'link', target: 'a.tar.gz' },
    { path: 'out', type: 'symlink', target: '../../../etc/passwd' },
    { path: 'loop', type: 'symlink', target: 'loop' },
  ];
  expect(await read(archive(saved(['a.tar.gz', 'b.tar.gz', 'x/hard'], files)))).toBe(
    one.config.digest,
  );
  for (const path of ['out', 'loop', '/etc/passwd']) {
    await expect(read(archive(saved([path], files)))).rejects.toThrow(`lacks the file ${path}`);
  }
});

test("reads Docker 25's form, by its manifest.json if its index is empty", async () => {
  const entries = layoutEntries({ one });
  expect(await read(archive(tarOf(entries)))).toBe(one.config.digest);
  const paths = one.layers.map(({ digest }) => `blobs/${digest.replace(':', '/')}`);
  const empty = { path: 'index.json', data: '{"schemaVersion":2,"manifests":null}' };
  expect(await read(archive(saved(paths, [...entries, empty])))).toBe(one.config.digest);
});

test('a compressed archive unpacks only so far', async () => {
  const path = archive(gzipSync(tarOf([{ path: 'zeros', data: Buffer.alloc(2 ** 21) }]))).split(
    ':',
  )[1]!;
  const options = { scratchDir: scratchDir(onTestFinished), maxUnpackedBytes: 2 ** 20 };
  await expect(archiveFiles(path, 'it', options)).rejects.toMatchObject({ code: 'too_large' });
});

test('a damaged archive is read or refused, and never crashes', async () => {
  const good = dockerArchive({ 'app:1': one });
  const used = [...good.keys()].filter((index) => good[index] !== 0);
  const source = archive(good);
  await fc.assert(
    fc.asyncProperty(fc.constantFrom(...used), fc.nat(255), async (index, value) => {
      writeFileSync(source.split(':')[1]!, Buffer.from(good).fill(value, index, index + 1));
      await readLocalImage(source).then(
        (image) => image.close(),
        (error) => expect(error.code).toBe('invalid_image'),
      );
    }),
    { seed: 1, numRuns: 100 },
  );
});
