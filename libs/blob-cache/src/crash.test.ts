import * as fs from 'node:fs';
import { pino } from 'pino';
import { expect, onTestFinished, test, vi } from 'vitest';
import { scratchDir } from '@offshoot/testing';
import { BlobCache } from './blob-cache';
import { CHUNK_BYTES as CHUNK } from './chunks';
import { diskUse, FakeOrigin, readAsBlockd } from './fake-origin';

/** Every change to the disk passes `around`, one at a time, so that it can be watched or failed. */
const disk = vi.hoisted(() => ({ around: (_name, step) => step() }));
vi.mock('node:fs/promises', async (original) => {
  const real = await original();
  let tail = Promise.resolve();
  const watched =
    (name, call) =>
    (...args) => {
      const result = tail.then(() => disk.around(name, () => call(...args)));
      tail = result.catch(() => undefined);
      return result;
    };
  const open = async (...args) => {
    const file = await real.open(...args);
    return Object.assign(file, { writev: watched('write', file.writev.bind(file)) });
  };
  const calls = ['mkdir', 'rename', 'unlink', 'rm'].map((name) => [
    name,
    watched(name, real[name]),
  ]);
  return { ...real, ...Object.fromEntries(calls), open: watched('create', open) };
});

const STEPS = ['create', 'mkdir', 'rename', 'rm', 'unlink', 'write'];
const MAX_BYTES = 3.5 * CHUNK;
const fake = new FakeOrigin();
const blobs = [fake.make(1, 1.5), fake.make(2, 3), fake.make(3, 2)];
const chunks = blobs.flatMap((blob) =>
  [0, 1, 2].filter((n) => n * CHUNK < blob.sizeBytes).map((n) => [blob, n]),
);
const open = (dir) =>
  BlobCache.open({ dir, maxBytes: MAX_BYTES, origin: fake.origin, log: pino({ level: 'silent' }) });

function intercept(around) {
  disk.around = around;
  const restore = () => void (disk.around = (_name, step) => step());
  onTestFinished(restore);
  return restore;
}

async function readAll(cache, damaged = false) {
  for (const [blob, n] of chunks) {
    const bytes = readAsBlockd(cache.dir, blob, n) ?? (await cache.supply(blob, n, false));
    expect(bytes.equals(fake.chunk(blob, n))).toBe(true);
    await cache.flush();
    if (damaged) await cache.supply(blob, n, true);
  }
  await cache.flush();
}

test('a crash after any step of a write, replacement or eviction costs only cached copies', async () => {
  const root = scratchDir(onTestFinished);
  const cache = await open(`${root}/live`);
  const steps = [];
  const restore = intercept(async (name, step) => {
    const result = await step();
    const [real, reported] = [diskUse(`${root}/live`), cache.stats().bytes];
    fs.cpSync(`${root}/live`, `${root}/${steps.length}`, { recursive: true });
    steps.push({ name, real, reported });
    return result;
  });
  await readAll(cache, true);
  restore();
  expect([...new Set(steps.map(({ name }) => name))].sort()).toEqual(STEPS);

  for (const [index, { real, reported }] of steps.entries()) {
    expect(real).toBeLessThanOrEqual(reported);
    expect(reported).toBeLessThanOrEqual(MAX_BYTES);
    const dir = `${root}/${index}`;
    const files = () =>
      fs.readdirSync(dir, { recursive: true, withFileTypes: true }).filter((each) => each.isFile());
    // A power cut can also leave a name whose data never reached the disk.
    for (const { path, name } of index % 2 ? files() : []) {
      fs.writeFileSync(`${path}/${name}`, Buffer.alloc(fs.statSync(`${path}/${name}`).size));
    }
    const restarted = await open(dir);
    expect(files().filter(({ name }) => !/^\d+$/.test(name))).toEqual([]);
    expect(diskUse(dir)).toBeLessThanOrEqual(restarted.stats().bytes);
    await readAll(restarted);
    expect(diskUse(dir)).toBeLessThanOrEqual(MAX_BYTES);
  }
});

test.each(STEPS.flatMap((name) => ['ENOSPC', 'EIO'].map((code) => [name, code])))(
  'when %s fails with %s, reads succeed within the bound, and the cache recovers',
  async (failing, code) => {
    const dir = scratchDir(onTestFinished);
    const cache = await open(dir);
    let failures = 0;
    const restore = intercept((name, step) => {
      if (name !== failing) return step();
      failures++;
      throw Object.assign(new Error(code), { code });
    });
    await readAll(cache, true);
    expect(failures).toBeGreaterThan(0);
    expect(diskUse(dir)).toBeLessThanOrEqual(MAX_BYTES);

    restore();
    const blob = fake.make(9, 1);
    await cache.supply(blob, 0, false);
    await cache.flush();
    expect(readAsBlockd(cache.dir, blob, 0)).toHaveLength(CHUNK);
    expect(diskUse(dir)).toBeLessThanOrEqual(cache.stats().bytes);
  },
);

test('with a folder that cannot be made, a chunk read in pieces is still fetched once', async () => {
  const file = `${scratchDir(onTestFinished)}/file`;
  fs.writeFileSync(file, '');
  const cache = await open(file);
  for (let round = 0; round < 3; round++) await readAll(cache);
  const fetchedBytes = blobs.reduce((sum, blob) => sum + blob.sizeBytes, 0);
  expect(cache.stats()).toMatchObject({ bytes: 0, fetchedBytes });
});
