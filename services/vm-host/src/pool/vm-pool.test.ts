import { afterEach, beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { poolSizes } from './sizes';
import { VmPool } from './vm-pool';

const shape = { vcpus: 1, memoryMib: 512 };

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

/** A pool with `empty` fake VMMs, and a rack of fake items that follows demand. */
function open(empty: number, most = () => 64) {
  const live = new Map<object, { kind: string; exit(): void }>();
  const recipes = new Set<string>();
  const make = async (kind: string) => {
    let exit!: () => void;
    const item = {
      exited: new Promise<void>((done) => (exit = done)),
      destroy: async () => void live.delete(item),
    };
    live.set(item, { kind, exit });
    return item;
  };
  const pool = new VmPool(
    { spawn: () => make('empty') } as never,
    empty,
    shape,
    createLogger('test', 'fatal'),
  );
  const rack = pool.addRack({ shelves: 2, most });
  onTestFinished(async () => {
    await pool.close();
    expect([live.size, recipes.size]).toEqual([0, 0]);
  });
  const start = (kind: string, makeOne = make) =>
    pool.quietly(async () => {
      rack.note(
        kind,
        1,
        () => (
          recipes.add(kind),
          { make: () => makeOne(kind), close: () => void recipes.delete(kind) }
        ),
      );
      const item = rack.take(kind);
      await item?.destroy();
      return item !== undefined;
    });
  const burst = async (kind: string, count: number) =>
    (await Promise.all(Array.from({ length: count }, () => start(kind)))).filter(Boolean).length;
  const after = async (ms: number) => {
    await vi.advanceTimersByTimeAsync(ms);
    const counts = {};
    for (const { kind } of live.values()) counts[kind] = (counts[kind] ?? 0) + 1;
    return counts;
  };
  return { pool, rack, live, recipes, start, burst, after };
}

test('a shelf grows to the latest burst and a spare, within the bound, and shrinks again', async () => {
  const { burst, after, recipes } = open(2);
  expect(await after(2000)).toEqual({ empty: 2 });
  expect(await burst('a', 32)).toBe(0);
  expect(await after(2000)).toEqual({ empty: 2, a: 33 });
  expect(await burst('a', 100)).toBe(33);
  expect(await after(2000)).toEqual({ empty: 2, a: 64 });
  expect(await after(600_000)).toEqual({ empty: 2 });
  expect(recipes.size).toBe(0);
});

test('a steady trickle keeps two ready, and what is asked for once keeps none', async () => {
  const { start, after } = open(0);
  await start('once');
  expect(await after(2000)).toEqual({});
  const hits: boolean[] = [];
  for (let second = 0; second < 700; second++) {
    hits.push(await start('steady'));
    await after(1000);
  }
  expect(hits.lastIndexOf(false)).toBe(1);
  expect(await after(0)).toEqual({ steady: 2 });
});

test('the kinds used last have the first claim, and a shortage of memory empties the rack', async () => {
  let most = 10;
  const { burst, after } = open(0, () => most);
  for (const kind of ['a', 'b', 'c']) await burst(kind, 6);
  expect(await after(10_000)).toEqual({ b: 3, c: 7 });
  most = 0;
  expect(await after(2000)).toEqual({});
});

test('an item that ends is replaced, and a kind that cannot be made is given up', async () => {
  const { start, burst, after, live, recipes } = open(0);
  await burst('a', 2);
  await after(2000);
  const [first, { exit }] = [...live][0]!;
  exit();
  const broken = vi.fn(() => Promise.reject(new Error('no')));
  for (let n = 0; n < 2; n++) await start('broken', broken);
  expect(await after(10_000)).toEqual({ a: 3 });
  expect([live.has(first), broken.mock.calls.length, [...recipes]]).toEqual([false, 1, ['a']]);
});

test('moved items serve their new kind for a while, and the old kind is stocked anew', async () => {
  const { rack, burst, after } = open(0);
  await burst('vacant', 3);
  await after(2000);
  await rack.take('vacant')?.destroy();
  rack.move('vacant', 'bound');
  expect(await after(1000)).toEqual({ vacant: 3 });
  expect(rack.take('vacant')).toBeUndefined();
  const moved = rack.take('bound');
  expect(moved).toBeDefined();
  await moved?.destroy();
  expect(await after(10_000)).toEqual({});
  await burst('vacant', 1);
  expect((await after(2000)).vacant).toBeGreaterThanOrEqual(4);
});

test('nothing is made while a start keeps the processors busy', async () => {
  const { pool, after } = open(4);
  await after(2000);
  let finish!: () => void;
  const finished = new Promise<void>((done) => (finish = done));
  const take = () =>
    pool.quietly(async () => (await pool.take(shape, 'restore')).destroy().then(() => finished));
  const starts = Array.from({ length: 512 }, take);
  expect(await after(5000)).toEqual({});
  finish();
  await Promise.all(starts);
  expect(await after(2000)).toEqual({ empty: 4 });
});

test('sizes follow memory, and a fixed pool holds only empty VMMs unless told otherwise', () => {
  const unset = { fixed: undefined, warm: undefined };
  expect(poolSizes(unset, 65_536)).toEqual({ empty: 8, built: 64, warm: 32 });
  expect(poolSizes(unset, 4096)).toEqual({ empty: 8, built: 16, warm: 4 });
  expect(poolSizes({ ...unset, fixed: 2 }, 65_536)).toEqual({ empty: 2, built: 0, warm: 0 });
  expect(poolSizes({ fixed: 0, warm: 3 }, 65_536)).toEqual({ empty: 0, built: 0, warm: 3 });
});
