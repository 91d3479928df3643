import * as fs from 'node:fs/promises';
import { gzipSync } from 'node:zlib';
import { blockdBinary } from '@offshoot/assets';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { Blockd, blobPath, CHUNK_BYTES, compressLayer, flattenLayers, sidecarPath } from './index';
import { digest, MIB, noise, PAGE, Rig, run } from './test-rig';

const binary = blockdBinary();
const image = noise('image', 2 * MIB);
const COLD_CHUNK = 8;
// Far enough in that the block around it lies in that chunk alone.
const COLD = COLD_CHUNK * CHUNK_BYTES + 4 * PAGE;
const failure = (code: string, text = '') =>
  expect.objectContaining({ code, message: expect.stringContaining(text) });

let rig: Rig;
let layer: string;
let layers: string[];
const read = (offset: number, blockd = rig.blockd) => blockd.read({ layers, offset, length: PAGE });
const page = (offset: number) => image.subarray(offset, offset + PAGE);

beforeEach(async () => {
  rig = await Rig.start(binary, 'none');
  layer = await rig.layer(image);
  layers = [await rig.blob(layer, { blockBytes: PAGE })];
});
afterEach(() => rig.dispose());

test('inspects and reads a stack, asks once for many readers, and reports use', async () => {
  expect(await rig.blockd.inspect({ layers })).toEqual({ virtualBytes: image.length });
  const resume = rig.blobs.stall();
  const reads = Array.from({ length: 20 }, () => read(COLD));
  await vi.waitFor(() => expect(rig.blobs.asked).not.toEqual([]), { timeout: 60_000 });
  resume();
  for (const bytes of await Promise.all(reads)) expect(bytes).toEqual(page(COLD));
  expect(rig.blobs.asked).toMatchObject([{ chunk: COLD_CHUNK, damaged: false }]);
  await vi.waitFor(() => expect(rig.blobs.recent).toContain(COLD_CHUNK), {
    timeout: 60_000,
  });
  await expect(read(image.length - 1)).rejects.toEqual(failure('invalid', 'past the end'));
});

test('with what locate lists in the cache, a new blockd asks for nothing', async () => {
  const ranges = await rig.blockd.locate({ layers, ranges: [[COLD, PAGE]] });
  expect(ranges.map(({ offset }) => offset % CHUNK_BYTES)).toEqual([0, 0, 0]);
  expect(ranges.reduce((sum, { length }) => sum + length, 0)).toBeLessThan(image.length / 2);
  const files = await Promise.all(ranges.map((range) => rig.blobs.cache(range)));
  rig.blobs.asked.length = 0;
  expect(await read(COLD, await rig.daemon('second'))).toEqual(page(COLD));
  expect(rig.blobs.asked).toEqual([]);

  // Whole and well formed, but another chunk's.
  await fs.copyFile(files[0][0], files[1][0]);
  expect(await read(COLD, await rig.daemon('third'))).toEqual(page(COLD));
  expect(rig.blobs.asked).toMatchObject([{ chunk: COLD_CHUNK, damaged: true }]);
});

test('a failed or malformed supply is unavailable, and is not remembered', async () => {
  rig.blobs.answer = () => Promise.reject(new Error(`the store is down\n${'😀'.repeat(9000)}`));
  await expect(read(0)).rejects.toEqual(failure('unavailable', 'the store is down'));
  for (const length of [0, 10 * CHUNK_BYTES]) {
    rig.blobs.answer = () => Buffer.alloc(length);
    await expect(read(0)).rejects.toEqual(failure('unavailable', 'wrong number of bytes'));
  }
  rig.blobs.answer = (bytes) => bytes;
  expect(await read(0)).toEqual(page(0));
});

test('refuses bad names, other kinds of layer, and what it was not started for', async () => {
  const inspect = (path: string) => rig.blockd.inspect({ layers: [path] });
  await expect(inspect('blob:../../etc:9')).rejects.toEqual(failure('invalid', 'blob:HEX:SIZE'));
  expect(() => blobPath({ digest: 'md5:00', sizeBytes: 1 })).toThrow('does not name a blob');
  await expect(inspect(rig.blobs.add(gzipSync(image)))).rejects.toEqual(
    failure('invalid', 'TurboOCI'),
  );
  await expect(inspect(rig.blobs.add(Buffer.alloc(0)))).rejects.toEqual(failure('corrupt'));
  await expect(rig.blockd.openMemory({ layers, sizeBytes: image.length })).rejects.toEqual(
    failure('invalid', 'no front end'),
  );
  const bare = await Blockd.start({ binary, frontEnd: 'none', runDir: rig.path() });
  rig.defer(() => bare.stop());
  await expect(bare.inspect({ layers })).rejects.toEqual(failure('invalid', 'no supplier'));
  await expect(compressLayer(binary, layer, rig.path(), { blockBytes: 5000 })).rejects.toEqual(
    failure('invalid', 'power of two'),
  );
  await expect(compressLayer(binary, layer, layer)).rejects.toEqual(failure('invalid', 'exists'));
});

test('flattens a ZFile in any kind of tar, and a bare layer only when asked', async () => {
  const flatten = async (path: string, options?: { foreign: boolean }) => {
    const out = rig.path();
    await flattenLayers(binary, [path], out, options);
    return digest(await fs.readFile(out));
  };
  const name = 'z'.repeat(90);
  const { fileBytes } = await compressLayer(binary, layer, `${rig.dir}/${name}`);
  expect((await fs.stat(`${rig.dir}/${name}`)).size).toBe(fileBytes);
  for (const format of ['ustar', 'pax', 'gnu']) {
    const tar = rig.path();
    await run('tar', ['-cf', tar, `--format=${format}`, '-C', rig.dir, name]);
    expect(await flatten(tar)).toBe(digest(image));
  }
  await fs.rm(sidecarPath(layer));
  await expect(flatten(layer)).rejects.toEqual(failure('corrupt', 'sidecar is missing'));
  expect(await flatten(layer, { foreign: true })).toBe(digest(image));
});
