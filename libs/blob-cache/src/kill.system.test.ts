import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { buildSync } from 'esbuild';
import { pino } from 'pino';
import { expect, onTestFinished, test } from 'vitest';
import { scratchDir, TIMEOUT_SCALE } from '@offshoot/testing';
import { BlobCache } from './blob-cache';
import { diskUse, FakeOrigin, readAsBlockd } from './fake-origin';

const MAX_BYTES = 2 * 2 ** 20;
/** Reads for ever through a cache a third the size of its blobs, and says when it has evicted. */
const LOAD = `
import { BlobCache } from './blob-cache';
import { FakeOrigin } from './fake-origin';
const fake = new FakeOrigin();
const blobs = [1, 2, 3, 4, 5, 6].map((seed) => fake.make(seed, 7.5));
const [dir, evictions] = process.argv.slice(2);
BlobCache.open({ dir, maxBytes: ${MAX_BYTES}, origin: fake.origin, log: console }).then(async (cache) => {
  for (let n = 0; ; n++) {
    await Promise.all([0, 1, 2].map((k) => cache.supply(blobs[(n + k) % 6], (n * 5 + k) % 7, k === 2)));
    // Replacing chunks faster than they are written would leave nothing to evict.
    if (n % 8 === 0) await cache.flush();
    if (cache.stats().evictions > evictions) process.stdout.write('.');
  }
});`;

test('a process killed while it writes and evicts leaves a cache that is right and bounded', async () => {
  const root = scratchDir(onTestFinished);
  const [dir, outfile] = [`${root}/cache`, `${root}/load.cjs`];
  const stdin = { contents: LOAD, resolveDir: fileURLToPath(new URL('.', import.meta.url)) };
  buildSync({ stdin, outfile, bundle: true, platform: 'node' });
  const fake = new FakeOrigin();
  const blobs = [1, 2, 3, 4, 5, 6].map((seed) => fake.make(seed, 7.5));

  for (const evictions of [1, 7, 20, 45, 90]) {
    const child = spawn(process.execPath, [outfile, dir, `${evictions}`], {
      timeout: 60_000 * TIMEOUT_SCALE,
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    onTestFinished(() => void child.kill('SIGKILL'));
    child.stdout.once('data', () => child.kill('SIGKILL'));
    expect(await once(child, 'exit')).toEqual([null, 'SIGKILL']);
    expect(diskUse(dir)).toBeLessThanOrEqual(MAX_BYTES);

    const log = pino({ level: 'silent' });
    const cache = await BlobCache.open({ dir, maxBytes: MAX_BYTES, origin: fake.origin, log });
    const chunks = blobs.flatMap((blob) => [0, 1, 2, 3, 4, 5, 6, 7].map((n) => [blob, n]));
    const found = chunks.map(([blob, n]) => readAsBlockd(cache.dir, blob, n));
    expect(found.some(Boolean)).toBe(true);
    for (const [index, [blob, n]] of chunks.entries()) {
      for (const bytes of [found[index], await cache.supply(blob, n, false)].filter(Boolean)) {
        expect(bytes.equals(fake.chunk(blob, n))).toBe(true);
      }
    }
    await cache.close();
    expect(diskUse(dir)).toBeLessThanOrEqual(MAX_BYTES);
  }
});
