import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import * as z from 'zod';
import { scratchDir, startS3 } from '@offshoot/testing';
import { openObjectStore } from './open';
import { Records } from './records';

let s3: Awaited<ReturnType<typeof startS3>>;
beforeAll(async () => void (s3 = await startS3()));
afterAll(() => s3?.stop());

const sourceOf = (bytes: Buffer, claimed = bytes) => ({
  sizeBytes: claimed.length,
  sha256: createHash('sha256').update(claimed).digest('hex'),
  async *read(offset: number, length: number) {
    yield bytes.subarray(offset, offset + length);
  },
});

async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}

const small = randomBytes(1_200_000);
/** Three parts in S3. */
const large = randomBytes(17_000_000);

describe.each([
  ['a folder', () => openObjectStore(pathToFileURL(`${scratchDir(onTestFinished)}/a b%`).href)],
  ['S3', () => openObjectStore({ ...s3.env, OFFSHOOT_STORE_URL: `${s3.url}/p/${randomUUID()}` })],
])('%s', (_name, open) => {
  test('stores, replaces, lists and deletes objects', async () => {
    const store = open();
    await store.check();
    await store.delete('f/a');
    expect(await store.list('f')).toEqual([]);
    for (const key of ['f/b', 'f/a', 'f/deep/c', 'ff/d']) await store.put(key, Buffer.from(key));
    await store.put('f/a', Buffer.from('again'));
    expect(await store.list('f')).toEqual(['f/a', 'f/b']);
    expect(String(await store.get('f/a'))).toBe('again');
    const found = await collect(store.scan('f'));
    expect(found).toMatchObject([
      { key: 'f/a', sizeBytes: 5 },
      { key: 'f/b', sizeBytes: 3 },
    ]);
    expect(Math.abs(Date.now() - found[0].modifiedAt.getTime())).toBeLessThan(3600_000);
    await store.delete('f/a');
    await expect(store.delete('f/b', AbortSignal.abort())).rejects.toThrow('abort');
    expect(await store.list('f')).toEqual(['f/b']);
  });

  test('says null of what is no object, and refuses what is no key', async () => {
    const store = open();
    await store.put('b/x', small);
    for (const key of ['b/y', 'c/x', 'b/x/y']) {
      const answers = [store.size(key), store.get(key), store.read(key, 0, 1)];
      expect(await Promise.all(answers)).toEqual([null, null, null]);
    }
    expect([await store.size('b'), await store.get('b')]).toEqual([null, null]);
    for (const key of ['../x', '/x', 'f/../../x', '', 'a b', 'x.partial']) {
      await expect(store.get(key)).rejects.toThrow('is not a key');
      await expect(store.put(key, small)).rejects.toThrow('is not a key');
    }
  });

  test('keeps its own copy of a file, and a failed put changes nothing', async () => {
    const [store, file] = [open(), `${scratchDir(onTestFinished)}/file`];
    writeFileSync(file, large);
    await store.putFile('b/x', file);
    writeFileSync(file, '');
    await expect(store.putFile('b/x', `${file}-not`)).rejects.toThrow('ENOENT');
    expect((await store.get('b/x')).equals(large)).toBe(true);
    expect([await store.size('b/x'), await store.list('b')]).toEqual([large.length, ['b/x']]);
    await store.putFile('b/x', file);
    expect([await store.size('b/x'), await store.get('b/x')]).toEqual([0, Buffer.alloc(0)]);
    expect(await collect(await store.read('b/x', 0, 9))).toEqual([]);
  });

  test('streams a range, which ends with the object', async () => {
    const store = open();
    await store.put('x', small);
    const read = async (offset, length, signal?) =>
      Buffer.concat(await collect(await store.read('x', offset, length, signal)));
    for (const [at, length] of [
      [0, 1],
      [7, 1_100_000],
      [1_199_999, 50],
      [1_200_000, 1],
    ]) {
      expect((await read(at, length)).equals(small.subarray(at, at + length))).toBe(true);
    }
    await expect(read(0, 0)).rejects.toThrow('not a range');
    await expect(read(0, 5, AbortSignal.abort())).rejects.toThrow('abort');
  });

  describe.each([
    ['small', small],
    ['large', large],
  ])('a %s source', (_size, bytes) => {
    const other = Buffer.from(bytes).fill(7, 100, 200);

    test('appears only if it matches its size and digest', async () => {
      const store = open();
      for (const wrong of [other, bytes.subarray(1)]) {
        await expect(store.putFrom('b/x', sourceOf(wrong, bytes))).rejects.toMatchObject({
          code: 'corrupt',
        });
      }
      expect([await store.list('b'), await store.abortStaleUploads(0)]).toEqual([[], 0]);
      await store.putFrom('b/x', sourceOf(bytes));
      expect((await store.get('b/x')).equals(bytes)).toBe(true);
    });

    test('that fails, or is given up, leaves the old object', async () => {
      const [store, giveUp] = [open(), new AbortController()];
      await store.put('x', Buffer.from('old'));
      const breaking = (action: () => void) => ({
        ...sourceOf(bytes),
        async *read(offset: number, length: number) {
          if (offset + length === bytes.length) action();
          yield bytes.subarray(offset, offset + length);
        },
      });
      const failing = breaking(() => expect.fail('the source broke'));
      await expect(store.putFrom('x', failing)).rejects.toThrow('the source broke');
      const abandoned = breaking(() => giveUp.abort());
      await expect(store.putFrom('x', abandoned, giveUp.signal)).rejects.toThrow('abort');
      expect(String(await store.get('x'))).toBe('old');
    });

    test('is stored whole by one of several writers, and all of them succeed', async () => {
      const store = open();
      await Promise.all([bytes, other, bytes].map((one) => store.putFrom('x', sourceOf(one))));
      const stored = await store.get('x');
      expect(stored.equals(bytes) || stored.equals(other)).toBe(true);
    });
  });

  test('holds records, and passes over one that is damaged', async () => {
    const [store, log] = [open(), { error: vi.fn() }];
    const records = new Records(store, 'r', z.object({ n: z.int() }), log);
    for (const n of [1, 2, 3]) await records.put(`id${n}`, { n });
    await records.delete('id3');
    await store.put('r/bad.json', Buffer.from('{"n":'));
    expect(await records.ids()).toEqual(['bad', 'id1', 'id2']);
    expect(await records.all()).toEqual([{ n: 1 }, { n: 2 }]);
    expect([await records.get('id3'), log.error.mock.calls.length]).toEqual([null, 1]);
  });
});
