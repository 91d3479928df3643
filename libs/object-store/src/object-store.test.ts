import { randomBytes } from 'node:crypto';
import { readdirSync, utimesSync, writeFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { describe, expect, onTestFinished, test } from 'vitest';
import { scratchDir } from '@offshoot/testing';
import { openObjectStore } from './open';

test('a folder stores, replaces, lists and deletes objects, and hides what a crash left', async () => {
  const dir = `${scratchDir(onTestFinished)}/a b%`;
  const store = openObjectStore(pathToFileURL(dir).href);
  expect([await store.get('f/a'), await store.list('f'), await store.delete('f/a')]).toEqual([
    null,
    [],
    undefined,
  ]);
  for (const key of ['f/b', 'f/a', 'f/deep/c', 'f/a']) await store.put(key, Buffer.from(`${key}!`));
  writeFileSync(`${dir}/f/z.123.partial`, 'half');
  expect(await store.list('f')).toEqual(['f/a', 'f/b']);
  expect(String(await store.get('f/a'))).toBe('f/a!');
  await store.delete('f/a');
  expect(await store.list('f')).toEqual(['f/b']);
  for (const key of ['../x', '/x', 'f/../../x', ''])
    await expect(store.get(key)).rejects.toThrow('is not a key');
});

/** What every kind of store must do for blobs. */
describe.each([['a folder', (dir) => openObjectStore(pathToFileURL(`${dir}/store`).href)]])(
  '%s',
  (_name, open) => {
    const content = randomBytes(1_200_000);
    async function setUp() {
      const dir = scratchDir(onTestFinished);
      const [store, file] = [open(dir), `${dir}/file`];
      writeFileSync(file, content);
      await store.putFile('b/x', file);
      const read = async (offset, length, signal?) => {
        const pieces = [];
        for await (const piece of await store.read('b/x', offset, length, signal))
          pieces.push(piece);
        return Buffer.concat(pieces);
      };
      return { store, file, read };
    }

    test('keeps its own copy of a file, and a failed put changes nothing', async () => {
      const { store, file } = await setUp();
      writeFileSync(file, '');
      await expect(store.putFile('b/x', `${file}-not`)).rejects.toThrow('ENOENT');
      expect((await store.get('b/x')).equals(content)).toBe(true);
      expect([await store.size('b/x'), await store.list('b')]).toEqual([content.length, ['b/x']]);
      await store.putFile('b/x', file);
      expect(await store.size('b/x')).toBe(0);
    });

    test('streams a range, which ends with the object', async () => {
      const { read } = await setUp();
      for (const [offset, length] of [
        [0, 1],
        [7, 1_100_000],
        [1_199_999, 50],
        [1_200_000, 1],
      ]) {
        expect((await read(offset, length)).equals(content.subarray(offset, offset + length))).toBe(
          true,
        );
      }
      await expect(read(0, 0)).rejects.toThrow('not a range');
      await expect(read(0, 5, AbortSignal.abort())).rejects.toThrow('abort');
    });

    test('says null of what is no object', async () => {
      const { store } = await setUp();
      for (const key of ['b/y', 'c/x']) {
        expect([await store.size(key), await store.read(key, 0, 1)]).toEqual([null, null]);
      }
      expect(await store.size('b')).toBe(null);
    });
  },
);

test("a folder deletes a crash's old copies, and not another writer's", async () => {
  const dir = scratchDir(onTestFinished);
  const store = openObjectStore(pathToFileURL(dir).href);
  await store.put('a', Buffer.from('a'));
  await store.putFile('b', `${dir}/a`);
  for (const name of ['old', 'new']) writeFileSync(`${dir}/.staging/${name}`, 'half');
  utimesSync(`${dir}/.staging/old`, 1, 1);
  await store.putFile('c', `${dir}/a`);
  expect(readdirSync(`${dir}/.staging`)).toEqual(['new']);
});

test('an unknown kind of store is refused', () => {
  expect(() => openObjectStore('s3://bucket')).toThrow('starts with file:');
});
