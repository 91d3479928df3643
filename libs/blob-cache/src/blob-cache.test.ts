import { execFileSync } from 'node:child_process';
import { pbkdf2 } from 'node:crypto';
import * as fs from 'node:fs';
import fc from 'fast-check';
import { pino } from 'pino';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { scratchDir, waitFor } from '@offshoot/testing';
import { BlobCache } from './blob-cache';
import { CHUNK_BYTES as CHUNK } from './chunks';
import { diskUse, FakeOrigin, readAsBlockd } from './fake-origin';

const MIB = 2 ** 20;
const range = (count, from = 0) => Array.from({ length: count }, (_, n) => from + n);
const never = () => new Promise<void>(() => undefined);

async function setUp(options = {}) {
  const [dir, fake] = [scratchDir(onTestFinished), new FakeOrigin()];
  const open = async (more = {}) => {
    const log = pino({ level: 'silent' });
    const all = { dir, maxBytes: 64 * MIB, origin: fake.origin, log, ...options, ...more };
    const cache = await BlobCache.open(all);
    onTestFinished(() => cache.close());
    return cache;
  };
  return { dir, fake, open, cache: await open(), spans: () => fake.calls.map(({ span }) => span) };
}

async function collect(pieces) {
  const all = [];
  for await (const piece of pieces) all.push(piece);
  return Buffer.concat(all);
}
const same = (a, b) => expect(a?.equals(b)).toBe(true);

describe('reads', () => {
  test('any ranges, read at once through a cache far too small, give the right bytes', async () => {
    const { cache, fake, dir } = await setUp({ maxBytes: MIB });
    const blobs = [fake.make(1, 20.3), fake.make(2, 0.01), fake.make(3, 3)];
    const read = fc.tuple(fc.constantFrom(...blobs), fc.nat(), fc.nat());
    const property = fc.asyncProperty(fc.array(read, { maxLength: 5 }), async (reads) => {
      await Promise.all(
        reads.map(async ([blob, a, b]) => {
          const offset = a % blob.sizeBytes;
          const length = b % (blob.sizeBytes - offset + 1);
          same(await collect(cache.read(blob, offset, length)), fake.slice(blob, offset, length));
          expect(cache.stats().bytes).toBeLessThanOrEqual(MIB);
        }),
      );
      await cache.flush();
      expect(diskUse(dir)).toBeLessThanOrEqual(cache.stats().bytes);
    });
    await fc.assert(property, { seed: 3, numRuns: 30 });
    expect(cache.stats().evictions).toBeGreaterThan(0);
  });

  test('many readers of a cold chunk cause one fetch, and blockd can read its file', async () => {
    const { cache, fake, spans } = await setUp();
    const blob = fake.make(1, 5.5);
    const readers = range(50).map((n) =>
      n % 2 ? cache.supply(blob, 5, false) : collect(cache.read(blob, 5 * CHUNK, CHUNK / 2)),
    );
    for (const bytes of await Promise.all(readers)) same(bytes, fake.chunk(blob, 5));
    await cache.flush();
    same(readAsBlockd(cache.dir, blob, 5), fake.chunk(blob, 5));
    same(await cache.supply(blob, 5, false), fake.chunk(blob, 5));
    expect(spans()).toEqual([[5, 1]]);
    expect(cache.stats()).toMatchObject({ fetches: 1, fetchedBytes: CHUNK / 2, hits: 1 });
  });

  test('neighbouring misses share a request, and scattered ones fetch nothing extra', async () => {
    const { cache, fake, spans } = await setUp();
    const blob = fake.make(1, 20);
    await Promise.all([4, 3, 12, 2].map((chunk) => cache.supply(blob, chunk, false)));
    for (const chunk of [17, 8, 9, 0]) await cache.supply(blob, chunk, false);
    expect(spans().join(' ')).toBe('2,3 12,1 17,1 8,1 9,1 0,1');
  });

  test('a sequential reader is read ahead of, more and more, up to the end', async () => {
    const { cache, fake, spans } = await setUp();
    const blob = fake.make(1, 40.5);
    for (const n of range(41)) same(await cache.supply(blob, n, false), fake.chunk(blob, n));
    expect(spans().map(([, count]) => count)).toEqual([1, 1, 2, 2, 4, 8, 16, 7]);
  });

  test('a supply needs no thread of the pool', async () => {
    const { cache, fake, dir } = await setUp();
    const blob = fake.make(1, 3);
    await cache.supply(blob, 0, false);
    await cache.flush();
    // Opening a FIFO holds a thread until a writer comes, as a read through blockd would.
    const fifo = `${dir}/fifo`;
    execFileSync('mkfifo', [fifo]);
    const stuck = range(Number(process.env.UV_THREADPOOL_SIZE ?? 4)).map(() =>
      fs.promises.open(fifo),
    );
    const queued = vi.fn();
    pbkdf2('a', 'b', 1, 1, 'sha1', queued);
    try {
      for (const n of [0, 2, 2]) same(await cache.supply(blob, n, false), fake.chunk(blob, n));
      expect([queued.mock.calls, fake.calls.length]).toEqual([[], 2]);
    } finally {
      const writer = fs.openSync(fifo, 'r+');
      for (const file of await Promise.all(stuck)) await file.close();
      fs.closeSync(writer);
    }
  });

  test('a bad digest or range is refused', async () => {
    const { cache, fake } = await setUp();
    const blob = fake.make(1, 1);
    for (const read of [
      () => cache.supply({ ...blob, digest: 'sha256:../x' }, 0, false),
      () => cache.supply(blob, 1, false),
      () => collect(cache.read(blob, -1, 1)),
      () => collect(cache.read(blob, 1, CHUNK)),
    ]) {
      await expect(read()).rejects.toMatchObject({ code: 'invalid_request' });
    }
  });

  test("a reader with a blob's wrong size spoils nothing for the others", async () => {
    const { cache, fake } = await setUp();
    const blob = fake.make(1, 1);
    const short = { ...blob, sizeBytes: 10 };
    const both = await Promise.all([short, blob].map((each) => cache.supply(each, 0, false)));
    expect(both.map(({ length }) => length)).toEqual([10, CHUNK]);
    await cache.supply(short, 0, false);
    same(await cache.supply(blob, 0, false), fake.chunk(blob, 0));
  });
});

describe('a faulty origin', () => {
  test.each([
    ['only', -1, 2],
    ['more than', 1, 0],
  ])('that sends %s what was asked gives an error', async (words, extra, kept) => {
    async function* origin(_blob, _offset, length) {
      yield* [Buffer.alloc(length - 1), Buffer.alloc(1 + extra)];
    }
    const { cache, fake } = await setUp({ origin });
    const blob = fake.make(1, 3);
    await expect(collect(cache.read(blob, 0, 3 * CHUNK))).rejects.toThrow(`sent ${words}`);
    await cache.flush();
    expect(range(3).filter((n) => readAsBlockd(cache.dir, blob, n))).toEqual(range(kept));
  });

  test('fails every waiting reader, and the failure is not remembered', async () => {
    const { cache, fake } = await setUp();
    const blob = fake.make(1, 1);
    fake.gate = () => Promise.reject(new Error('down'));
    const results = await Promise.allSettled(range(3).map(() => cache.supply(blob, 0, false)));
    expect(results.map(({ reason }) => reason.message)).toEqual(['down', 'down', 'down']);
    fake.gate = () => undefined;
    same(await cache.supply(blob, 0, false), fake.chunk(blob, 0));
  });

  test('that stalls is given up at the deadline, or at a close', async () => {
    const { cache, fake, open } = await setUp();
    const blob = fake.make(1, 1);
    fake.gate = never;
    const waiting = expect(cache.supply(blob, 0, false)).rejects.toThrow('closed');
    await waitFor(() => fake.calls.length === 1);
    await cache.close();
    await waiting;
    await expect((await open({ stallMs: 10 })).supply(blob, 0, false)).rejects.toThrow('stalled');
  });

  test('of one blob holds up no other, and gets a bounded number of requests', async () => {
    const { cache, fake } = await setUp();
    const [down, up] = [{ ...fake.make(1, 1), sizeBytes: 2 ** 30 }, fake.make(2, 1)];
    fake.contents.set(down.digest, Buffer.alloc(200 * CHUNK));
    fake.gate = (digest) => (digest === down.digest ? never() : undefined);
    void Promise.allSettled(range(100).map((n) => cache.supply(down, 2 * n, false)));
    same(await cache.supply(up, 0, false), fake.chunk(up, 0));
    expect(fake.calls).toHaveLength(16 + 1);
  });

  test('of many blobs holds up no other, in either lane, for more than a second', async () => {
    const { cache, fake } = await setUp();
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    onTestFinished(() => void vi.useRealTimers());
    const [up, zeros] = [fake.make(1, 20), Buffer.alloc(60 * CHUNK)];
    fake.gate = (digest) => (digest === up.digest ? undefined : never());
    const down = range(32).map((n) => ({
      digest: `sha256:${`${n}`.padStart(64, '0')}`,
      sizeBytes: zeros.length,
    }));
    for (const { digest } of down) fake.contents.set(digest, zeros);
    void Promise.allSettled([
      ...range(20).flatMap((n) => down.map((blob) => cache.supply(blob, 2 * n, false))),
      ...down.slice(0, 8).map((blob) => collect(cache.read(blob, 40 * CHUNK, 20 * CHUNK))),
    ]);
    const reads = [cache.supply(up, 0, false), collect(cache.read(up, CHUNK, 19 * CHUNK))];
    await new Promise(setImmediate);
    expect(fake.calls).toHaveLength(64 + 8);
    vi.advanceTimersByTime(1000);
    same(Buffer.concat(await Promise.all(reads)), fake.contents.get(up.digest));
    expect(fake.calls).toHaveLength(32 * 16 + 8 + 2);
  });
});

describe('the files', () => {
  test('that are torn, zeroed, cut, misplaced or gone are fetched again and mended', async () => {
    const { cache, fake, open } = await setUp();
    const [blob, other] = [fake.make(1, 8), fake.make(2, 8)];
    for (const each of [blob, other]) await collect(cache.read(each, 0, each.sizeBytes));
    await cache.close();
    const path = (n, of = blob) => `${cache.dir}/${of.digest.slice(7)}/${n}`;
    const harms = [
      () => fs.writeFileSync(path(0), fs.readFileSync(path(0)).fill(0, 4096, 8192)),
      () => fs.writeFileSync(path(1), Buffer.alloc(CHUNK + 4)),
      () => fs.truncateSync(path(2), 70_000),
      () => fs.truncateSync(path(3), 0),
      () => fs.copyFileSync(path(7), path(4)),
      () => fs.copyFileSync(path(5, other), path(5)),
      () => fs.rmSync(path(6)),
    ];
    const again = await open();
    for (const read of [
      () => collect(again.read(blob, 0, blob.sizeBytes)),
      () => Promise.all(range(8).map((n) => again.supply(blob, n, false))).then(Buffer.concat),
    ]) {
      for (const harm of harms) harm();
      const before = again.stats().fetchedBytes;
      same(await read(), fake.contents.get(blob.digest));
      await again.flush();
      expect(again.stats().fetchedBytes - before).toBe(harms.length * CHUNK);
      for (const n of range(8)) same(readAsBlockd(again.dir, blob, n), fake.chunk(blob, n));
    }
  });

  test('are written after a delay, if one is set, or at a close', async () => {
    const { cache, fake, open } = await setUp({ writeDelayMs: 3600_000 });
    const blob = fake.make(1, 3);
    for (const offset of [0, 9]) await collect(cache.read(blob, offset, 1));
    expect([readAsBlockd(cache.dir, blob, 0), fake.calls.length]).toEqual([undefined, 1]);
    await cache.close();
    same(readAsBlockd(cache.dir, blob, 0), fake.chunk(blob, 0));
    await (await open({ writeDelayMs: 5 })).supply(blob, 2, false);
    await waitFor(() => !!readAsBlockd(cache.dir, blob, 2));
  });

  test('may all be deleted under a running cache', async () => {
    const { cache, fake, dir } = await setUp();
    const blob = fake.make(1, 1);
    for (let round = 0; round < 2; round++) {
      fs.rmSync(dir, { recursive: true });
      await cache.supply(blob, 0, false);
      await cache.flush();
      same(readAsBlockd(cache.dir, blob, 0), fake.chunk(blob, 0));
    }
  });

  test('survive a restart, which clears litter and keeps to a smaller bound', async () => {
    const { cache, fake, open, dir } = await setUp();
    const blobs = range(20).map((n) => fake.make(n, n < 2 ? 8 : 0.01));
    for (const blob of blobs) await collect(cache.read(blob, 0, blob.sizeBytes));
    await cache.close();
    const [used, fetches] = [diskUse(dir), fake.calls.length];
    fs.writeFileSync(`${cache.dir}/${blobs[0].digest.slice(7)}/9.partial`, 'half');
    fs.mkdirSync(`${cache.dir}/${'0'.repeat(64)}`);

    const again = await open();
    expect([again.stats().bytes, diskUse(dir)]).toEqual([cache.stats().bytes, used]);
    for (const blob of blobs) await collect(again.read(blob, 0, blob.sizeBytes));
    expect(fake.calls).toHaveLength(fetches);
    await again.close();
    await open({ maxBytes: MIB });
    expect(diskUse(dir)).toBeLessThanOrEqual(MIB);
  });

  test('that guests keep reading outlast a scan of five times the cache', async () => {
    const { cache, fake } = await setUp({ maxBytes: 2 * MIB });
    const [hot, once, scan] = [fake.make(1, 6), fake.make(2, 2), fake.make(3, 80)];
    for (const blob of [hot, once]) await collect(cache.read(blob, 0, blob.sizeBytes));
    await cache.flush();
    const now = vi.spyOn(performance, 'now');
    onTestFinished(() => now.mockRestore());
    for (const ms of [1e9, 2e9]) {
      now.mockReturnValue(ms);
      cache.touched(hot.digest, range(6));
    }
    for (const n of range(80)) {
      await cache.supply(scan, n, false);
      await cache.flush();
      cache.touched(scan.digest, [n, n, n]);
    }
    const kept = (blob) => range(6).filter((n) => readAsBlockd(cache.dir, blob, n));
    expect([kept(hot), kept(once)]).toEqual([range(6), []]);
  });

  test('are seeded from a published file, up to half of the cache', async () => {
    const { cache, fake, dir } = await setUp({ maxBytes: 2 * MIB });
    const blob = fake.make(1, 20.5);
    fs.writeFileSync(`${dir}/file`, fake.contents.get(blob.digest));
    await cache.seed(blob, `${dir}/file`);
    await cache.flush();
    expect(range(21).filter((n) => readAsBlockd(cache.dir, blob, n))).toEqual(range(8));
    same(await collect(cache.read(blob, 0, MIB)), fake.slice(blob, 0, MIB));
    expect(fake.calls).toEqual([]);
    await expect(cache.seed({ ...blob, sizeBytes: 5 }, `${dir}/file`)).rejects.toThrow('size');
  });
});

describe('a pack', () => {
  async function withPack(options = {}) {
    const parts = await setUp(options);
    const { fake, dir } = parts;
    const [disk, memory] = [fake.make(1, 30), fake.make(2, 4.5)];
    const ranges = [
      { ...memory, offset: 2 * CHUNK, length: 2.5 * CHUNK },
      { ...disk, offset: 10 * CHUNK, length: 12 * CHUNK },
    ];
    const writer = await parts.open({ dir: `${dir}/writer` });
    await writer.writePack(ranges, `${dir}/pack`);
    const pack = { blob: fake.add(fs.readFileSync(`${dir}/pack`)), ranges };
    fake.calls.length = 0;
    const sources = () => fake.calls.map(({ digest }) => digest);
    return { ...parts, disk, memory, pack, sources };
  }

  test('comes in one request, which readers join, and is usable as it arrives', async () => {
    const { cache, fake, disk, memory, pack, sources } = await withPack();
    // Patience must not run out, however slow this machine is.
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    onTestFinished(() => void vi.useRealTimers());
    let release;
    const held = new Promise<void>((resolve) => (release = resolve));
    fake.gate = (_, offset) => (offset > 4 * CHUNK ? held : undefined);
    const done = cache.prefetch(pack);
    const late = cache.supply(disk, 21, false);
    same(await cache.supply(memory, 4, false), fake.chunk(memory, 4));
    release();
    same(await late, fake.chunk(disk, 21));
    await Promise.all([done, cache.prefetch(pack)]);
    await cache.flush();
    for (const n of range(12, 10)) same(readAsBlockd(cache.dir, disk, n), fake.chunk(disk, n));
    expect(sources()).toEqual([pack.blob.digest]);
  });

  test.each([
    { chunks: 4, waits: 1 },
    { chunks: 10, waits: 2 },
  ])('that stops after $chunks of 14 chunks gets $waits waits', async ({ chunks, waits }) => {
    const { cache, fake, disk, pack, sources } = await withPack();
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    onTestFinished(() => void vi.useRealTimers());
    const stopped = new Promise<void>((resolve) => {
      fake.gate = (digest, offset) =>
        digest === pack.blob.digest && offset > chunks * CHUNK ? (resolve(), never()) : undefined;
    });
    void cache.prefetch(pack);
    const last = cache.supply(disk, 21, false);
    await stopped;
    for (let wait = 0; wait < waits; wait++) {
      expect(sources()).toEqual([pack.blob.digest]);
      vi.advanceTimersByTime(500);
      await new Promise(setImmediate);
    }
    expect(sources()).toEqual([pack.blob.digest, disk.digest]);
    same(await last, fake.chunk(disk, 21));
  });

  test('that arrives all at once still leaves turns of the event loop to others', async () => {
    const { cache, pack } = await withPack();
    const done = cache.prefetch(pack);
    for (let seen = 0; seen < pack.blob.sizeBytes;) {
      await new Promise(setImmediate);
      expect(cache.stats().fetchedBytes - seen).toBeLessThan(5 * CHUNK);
      seen = cache.stats().fetchedBytes;
    }
    await done;
  });

  test('skips what the cache has, but for small gaps', async () => {
    const { cache, fake, disk, pack, spans } = await withPack();
    await collect(cache.read(disk, 11 * CHUNK, 1));
    await collect(cache.read(disk, 14 * CHUNK, 6 * CHUNK));
    fake.calls.length = 0;
    await cache.prefetch(pack);
    expect(spans().join(' ')).toBe('0,7 12.5,2');
    same(
      await collect(cache.read(disk, 10 * CHUNK, 12 * CHUNK)),
      fake.slice(disk, 10 * CHUNK, 12 * CHUNK),
    );
    expect(fake.calls).toHaveLength(2);
  });

  test('that hangs holds up no guest, even when such packs fill every place', async () => {
    const { cache, fake, disk, memory, pack } = await withPack();
    fake.gate = (digest) => (digest === pack.blob.digest ? never() : undefined);
    for (const n of range(12)) {
      const ranges = [{ ...disk, offset: n * CHUNK, length: CHUNK }];
      void cache.prefetch({ blob: pack.blob, ranges });
    }
    await waitFor(() => fake.calls.length === 8);
    // One that no pack has, one whose pack is queued, and one whose pack is under way.
    for (const [blob, n] of [
      [memory, 0],
      [disk, 11],
      [disk, 0],
    ]) {
      same(await cache.supply(blob, n, false), fake.chunk(blob, n));
    }
  });

  test('that is missing or malformed fails nobody', async () => {
    const { cache, fake, disk, pack } = await withPack();
    fake.contents.delete(pack.blob.digest);
    const done = cache.prefetch(pack);
    same(await cache.supply(disk, 12, false), fake.chunk(disk, 12));
    await done;
    await cache.prefetch({ ...pack, blob: { ...pack.blob, sizeBytes: 5 } });
  });

  test('that cannot be written leaves no file', async () => {
    const { cache, fake, disk, pack, dir } = await withPack();
    fake.contents.delete(disk.digest);
    await expect(cache.writePack(pack.ranges, `${dir}/out`)).rejects.toThrow('no blob');
    expect(fs.existsSync(`${dir}/out`)).toBe(false);
  });
});
