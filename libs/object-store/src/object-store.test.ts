import { writeFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test } from 'vitest';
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

test('an unknown kind of store is refused', () => {
  expect(() => openObjectStore('s3://bucket')).toThrow('starts with file:');
});
