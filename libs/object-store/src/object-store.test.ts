import { mkdirSync, readdirSync, utimesSync, writeFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test, vi } from 'vitest';
import * as z from 'zod';
import { scratchDir } from '@offshoot/testing';
import { checkObjectStore, openObjectStore } from './open';
import { planParts } from './s3/multipart';
import { parseStoreUrl, storeSettings } from './settings';

test("a folder hides what a crash left, and deletes it but not another writer's", async () => {
  const dir = scratchDir(onTestFinished);
  const store = openObjectStore(pathToFileURL(dir).href);
  for (const folder of ['.staging', 'f']) mkdirSync(`${dir}/${folder}`);
  for (const name of ['.staging/old', '.staging/new', 'f/z.123.partial']) {
    writeFileSync(`${dir}/${name}`, 'half');
  }
  utimesSync(`${dir}/.staging/old`, 1, 1);
  expect([await store.list('f'), await store.abortStaleUploads(3600_000)]).toEqual([[], 1]);
  expect(readdirSync(`${dir}/.staging`)).toEqual(['new']);
});

test('a service cannot start with a file for its folder', async () => {
  const file = `${scratchDir(onTestFinished)}/file`;
  writeFileSync(file, '');
  const store = openObjectStore(pathToFileURL(file).href);
  await expect(checkObjectStore(store, { warn: vi.fn() })).rejects.toThrow(`${file} cannot be`);
});

test('a URL names a folder, or a bucket and a prefix', () => {
  expect(['file:///a%20b', 's3://b.1/', 's3://b-2/x/y/'].map(parseStoreUrl)).toEqual([
    { folder: '/a b' },
    { bucket: 'b.1', prefix: '' },
    { bucket: 'b-2', prefix: 'x/y/' },
  ]);
  const wrong = ['/dir', 'file://dir/x', 'gs://abc', 's3://', 's3://Abc', 's3://abc/../x'];
  for (const url of [...wrong, 's3://key:secret@abc', 's3://abc:9000/x', 's3://abc?region=x']) {
    expect(() => openObjectStore(url), url).toThrow(/^OFFSHOOT_STORE_URL must be file:[^@]*$/);
  }
});

test('an endpoint holds no secret, and needs both keys', () => {
  const parse = (OFFSHOOT_S3_ENDPOINT: string) =>
    z.object(storeSettings).parse({ OFFSHOOT_STORE_URL: 's3://abc', OFFSHOOT_S3_ENDPOINT });
  for (const url of ['s3:9000', 'http://me:secret@s3', 'http://s3:port']) {
    expect(() => parse(url), url).toThrow('must be an http');
  }
  const settings = parse('http://127.0.0.1:9000');
  expect(() => openObjectStore(settings)).toThrow('AWS_ACCESS_KEY_ID is not set');
  expect(() => openObjectStore({ ...settings, AWS_ACCESS_KEY_ID: 'id' })).toThrow(
    'AWS_SECRET_ACCESS_KEY is not set',
  );
});

test("parts stay within S3's limits, and within 64 MiB of memory up to 300 GiB", () => {
  const [MIB, GIB] = [2 ** 20, 2 ** 30];
  for (const size of [9 * MIB, 80_000 * MIB, 80_000 * MIB + 1, 300 * GIB, 2048 * GIB, 5120 * GIB]) {
    const { partBytes, parallel } = planParts(size);
    expect(Math.ceil(size / partBytes)).toBeLessThanOrEqual(10_000);
    expect(partBytes).toBeGreaterThanOrEqual(5 * MIB);
    expect(partBytes * parallel).toBeLessThanOrEqual(size <= 300 * GIB ? 64 * MIB : size / 4900);
  }
  expect(() => planParts(5120 * GIB + 1)).toThrow('at most 5 TiB');
});
