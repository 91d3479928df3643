import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { poolSizes, VmPool } from './vm-pool';

const shape = { vcpus: 1, memoryMib: 512 };

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

/** How many fake VMMs are ready: at first, after a burst of starts, and ten minutes later. */
async function readyAround(sizes, starts: number) {
  let ready = 0;
  const spawn = async () => {
    ready++;
    return { exited: new Promise(() => {}), destroy: async () => void ready-- };
  };
  const pool = new VmPool({ spawn } as never, sizes, shape, createLogger('test', 'fatal'));
  const after = async (ms: number) => (await vi.advanceTimersByTimeAsync(ms), ready);
  const first = await after(2000);
  const start = () => pool.quietly(async () => (await pool.take(shape, 'restore')).destroy());
  await Promise.all(Array.from({ length: starts }, start));
  const counts = [first, await after(2000), await after(600_000)];
  await pool.close();
  expect(ready).toBe(0);
  return counts;
}

test('the pool grows to the latest burst, within its bound, and shrinks again', async () => {
  expect(await readyAround(poolSizes(undefined, 65_536), 32)).toEqual([8, 32, 8]);
  expect(await readyAround(poolSizes(undefined, 65_536), 100)).toEqual([8, 64, 8]);
  expect(await readyAround(poolSizes(undefined, 4096), 100)).toEqual([8, 16, 8]);
});

test('a size that is set holds', async () => {
  expect(await readyAround(poolSizes(2, 65_536), 32)).toEqual([2, 2, 2]);
  expect(await readyAround(poolSizes(0, 65_536), 32)).toEqual([0, 0, 0]);
});
