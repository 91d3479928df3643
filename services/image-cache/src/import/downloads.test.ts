import { scratchDir } from '@offshoot/testing';
import { expect, onTestFinished, test } from 'vitest';
import { Downloads, Spools } from './downloads';

test('closing waits for a scratch file that a reader has begun to give up', async () => {
  const spools = new Spools(scratchDir(onTestFinished), 100);
  const fakeRepository: any = {
    async *download(_layer: unknown, _caller: unknown, from = 0) {
      if (from === 0) yield Buffer.from('layer');
    },
  };
  const layers: any = [
    { digest: 'spooled', size: 5 },
    { digest: 'streamed', size: 101 },
  ];
  const progress: any = { task() {}, log() {} };
  const downloads = new Downloads(spools, 'scope', fakeRepository, layers, progress);
  const { signal } = new AbortController();
  await downloads.read(0, signal).next();
  expect(spools.usedBytes).toBe(5);

  const next = downloads.read(1, signal).next();
  await downloads.close();
  expect(spools.usedBytes).toBe(0);
  await next;
});
