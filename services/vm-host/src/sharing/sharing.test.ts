import { createHash, randomBytes } from 'node:crypto';
import { readdirSync, writeFileSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { buffer } from 'node:stream/consumers';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { OffshootError } from '@offshoot/contracts';
import { fakeManifest, scratchDir, waitFor } from '@offshoot/testing';
import { BlobHolds } from '../storage/blob-holds';
import { Backlog } from './backlog';
import { evict } from './eviction';
import { Loans } from './loans';
import { smallLayers } from './prefetch';
import { Staging } from './staging';

const content = randomBytes(1000);
const digest = `sha256:${createHash('sha256').update(content).digest('hex')}`;
const blob = { digest, sizeBytes: content.length };
const away = new OffshootError('unavailable', 'the store is away');

describe('staging', () => {
  test('offers its blobs again after a crash, and nothing half written', async () => {
    const dir = scratchDir(onTestFinished);
    expect(await (await Staging.open(dir)).add((path) => writeFile(path, content))).toEqual(blob);
    writeFileSync(`${dir}/torn.new`, 'x');
    const staging = await Staging.open(dir);
    const found: unknown[] = [];
    staging.follow((each) => found.push(each));
    expect([found, readdirSync(dir).length]).toEqual([[blob], 1]);

    const reading = await staging.read(blob, 10, 500);
    await staging.remove(digest);
    expect(await buffer(reading!)).toEqual(content.subarray(10, 510));
    expect(await staging.read(blob, 0, 1)).toBeNull();
  });

  test('refuses a copy with the wrong digest', async () => {
    const dir = scratchDir(onTestFinished);
    const adding = (await Staging.open(dir)).add((path) => writeFile(path, 'other'), blob);
    await expect(adding).rejects.toMatchObject({ code: 'corrupt' });
    expect(readdirSync(dir)).toEqual([]);
  });
});

describe('a borrowed blob', () => {
  /** A fake lender that sends `bytes` bytes and then fails, and a fake store. */
  async function setUp(lender: { bytes: number; error?: OffshootError }, store = { has: false }) {
    const dir = scratchDir(onTestFinished);
    const staging = await Staging.open(`${dir}/staged`);
    const parts = {
      staging,
      timeoutScale: 1,
      storeHas: async () => store.has,
      store: async function* (_blob: unknown, offset: number, length: number) {
        if (!store.has) throw new OffshootError('not_found', 'no such blob');
        yield content.subarray(offset, offset + length);
      },
      lender: () => ({
        origin: async function* (_blob: unknown, offset: number, length: number) {
          yield content.subarray(offset, Math.min(offset + length, Math.max(offset, lender.bytes)));
          if (lender.error) throw lender.error;
        },
      }),
    };
    await (await Loans.open(`${dir}/loans`, parts)).borrow(blob, 'node-2');
    // As after a restart.
    const loans = await Loans.open(`${dir}/loans`, parts);
    const read = () => buffer(loans.origin(blob, 0, blob.sizeBytes, new AbortController().signal));
    return { loans, staging, read, onDisk: () => readdirSync(`${dir}/loans`).length };
  }

  test('is read from its lender while the store lacks it', async () => {
    expect(await (await setUp({ bytes: 1000 })).read()).toEqual(content);
  });

  test('is read on from the store when its lender dies after the upload', async () => {
    const store = { has: false };
    const { read, onDisk } = await setUp({ bytes: 300, error: away }, store);
    const reading = read();
    setTimeout(() => (store.has = true), 50);
    expect([await reading, onDisk()]).toEqual([content, 0]);
  });

  test('is copied before a snapshot depends on it', async () => {
    const lender: Parameters<typeof setUp>[0] = { bytes: 1000 };
    const { loans, staging, read } = await setUp(lender);
    await loans.settle([blob]);
    Object.assign(lender, { bytes: 0, error: away });
    expect([staging.has(digest), await read()]).toEqual([true, content]);
  });

  test('that is out of reach fails the snapshot, and can be tried again', async () => {
    const store = { has: false };
    const { loans, staging } = await setUp({ bytes: 10, error: away }, store);
    await expect(loans.settle([blob])).rejects.toMatchObject({ code: 'unavailable' });
    store.has = true;
    await loans.settle([blob]);
    expect(staging.count).toBe(0);
  });

  test('is forgotten once no guest holds it', async () => {
    const { loans, onDisk } = await setUp({ bytes: 1000 });
    await loans.sweep(() => true);
    expect(onDisk()).toBe(1);
    await loans.sweep(() => false);
    expect(onDisk()).toBe(0);
  });
});

describe('the backlog', () => {
  const newBacklog = () => {
    const backlog = new Backlog({ warn: vi.fn() });
    onTestFinished(() => backlog.stop());
    return backlog;
  };

  test('retries through an outage, and says why a wait was too short', async () => {
    const backlog = newBacklog();
    const run = vi.fn().mockRejectedValue(away);
    backlog.add('a', { run });
    await expect(backlog.wait('a', 20)).rejects.toThrow('the store is away');
    await expect(backlog.emptied(60_000, false)).rejects.toThrow('the store is away');
    run.mockResolvedValue(undefined);
    await waitFor(() => backlog.size === 0);
  });

  test('runs what is awaited ahead of what is slow or held back', async () => {
    const backlog = newBacklog();
    for (const name of 'abcde') backlog.add(name, { run: () => new Promise(() => undefined) });
    const run = vi.fn().mockResolvedValue(undefined);
    backlog.add('urgent', { run, ready: () => false });
    expect(run).not.toHaveBeenCalled();
    await backlog.wait('urgent', 60_000);
    expect(backlog.size).toBe(5);
  });

  test('tells a waiter of a lasting failure at once', async () => {
    const backlog = newBacklog();
    backlog.add('a', { run: () => Promise.reject(new OffshootError('corrupt', 'damaged')) });
    await expect(backlog.wait('a', 3600_000)).rejects.toMatchObject({ code: 'corrupt' });
  });
});

test('a full disk evicts the oldest stored snapshots, and never an only copy', async () => {
  const dropped: string[] = [];
  await evict({
    layers: { deleted: async () => undefined },
    snapshots: {
      oldestFirst: () => [...'abcd'].map((id) => fakeManifest({ id })),
      isStored: (id) => id !== 'a',
    },
    drop: async (id) => void dropped.push(id),
    space: async () => ({ availableMib: 50 * dropped.length, totalMib: 1000 }),
    reservedMib: 100,
  });
  expect(dropped).toEqual(['b', 'c']);
});

test('holdings include blobs that were let go of late', () => {
  let nowMs = 0;
  const holds = new BlobHolds(() => nowMs);
  for (const each of 'aab') holds.hold(each);
  for (const each of 'ab') holds.release(each);
  nowMs = 100;
  expect([holds.within(100), holds.within(99)]).toEqual([['a', 'b'], ['a']]);
});

test("only a sandbox's own small layers are fetched whole", () => {
  const layer = (id: string, mib: number, own?: true) => ({
    id,
    digest: id,
    own,
    fileBytes: mib * 2 ** 20,
  });
  const manifest = fakeManifest({
    disk: [layer('image', 1), layer('d1', 16, true), layer('d2', 16, true)],
    memory: [
      layer('boot', 1),
      layer('m1', 16, true),
      layer('large', 17, true),
      layer('m2', 1, true),
    ],
  });
  expect(smallLayers(manifest).map((each) => each.digest)).toEqual(['m2', 'm1', 'd2']);
});
