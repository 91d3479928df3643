import { createLogger } from '@offshoot/telemetry';
import { startRedis, waitFor } from '@offshoot/testing';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { Locks, openRedis } from './index';

const LONG_MS = 600_000;
const SHORT_MS = 1000;
let server;
beforeAll(async () => void (server = await startRedis()));
afterAll(() => server.stop());

async function replica(leaseMs = LONG_MS) {
  const redis = await openRedis(server.url, 1, createLogger('test', 'fatal'));
  onTestFinished(() => redis.disconnect());
  return { redis, locks: new Locks(redis, 'lock:', leaseMs) };
}

/** Resolves once it has the lock. */
const hold = (locks, name, signal?) =>
  new Promise((held) => {
    const done = locks.run(
      name,
      (lost) => new Promise((release) => held({ lost, release, done })),
      signal,
    );
  });

test('holders on several replicas never overlap, and a failure gives the lock back', async () => {
  const replicas = [await replica(), await replica(), await replica()];
  const add = ({ redis, locks }, fails) =>
    locks.run('counter', async () => {
      await redis.set('count', Number(await redis.get('count')) + 1);
      if (fails) throw new Error('failed');
    });
  const ends = await Promise.allSettled(
    replicas.flatMap((each) => [false, true, false, false].map((fails) => add(each, fails))),
  );
  expect(ends.filter(({ status }) => status === 'rejected')).toHaveLength(3);
  expect(await replicas[0].redis.get('count')).toBe('12');
});

test('a try gives way to any holder of that name', async () => {
  const [first, second] = [await replica(), await replica()];
  const { release } = await hold(first.locks, 'tried');
  for (const { locks } of [first, second]) {
    expect(await locks.tryRun('tried', () => 'ran')).toBeUndefined();
    expect(await locks.run('another', () => 'ran')).toBe('ran');
  }
  release();
  await waitFor(() => second.locks.tryRun('tried', () => true));
});

test('an abort ends a wait, behind either replica, but not work that has begun', async () => {
  const [first, second] = [await replica(), await replica()];
  const stop = new AbortController();
  const { release, done } = await hold(first.locks, 'aborted', stop.signal);
  const work = vi.fn();
  const waits = [first, second].map(({ locks }) => locks.run('aborted', work, stop.signal));
  stop.abort(new Error('enough'));
  await Promise.all(waits.map((wait) => expect(wait).rejects.toThrow('enough')));
  release('finished');
  expect(await done).toBe('finished');
  for (const { locks } of [first, second]) await locks.run('aborted', () => undefined);
  expect(work).not.toHaveBeenCalled();
});

test('a lock is renewed, passes on when its holder is cut off, and is not freed by that one', async () => {
  const [first, second] = [await replica(SHORT_MS), await replica()];
  const stale = await hold(first.locks, 'leased');
  const endMs = async () => Date.now() + (await second.redis.pttl('lock:leased'));
  const firstEndMs = await endMs();
  await waitFor(async () => (await endMs()) > firstEndMs + SHORT_MS / 8);

  first.redis.disconnect();
  const next = await hold(second.locks, 'leased');
  await waitFor(() => stale.lost.aborted);
  await first.redis.connect();
  stale.release();
  await stale.done;
  expect(await first.locks.tryRun('leased', () => 'ran')).toBeUndefined();
  expect(next.lost.aborted).toBe(false);
  next.release();
});

test('a lock outlasts a restart of Redis, during which a wait fails as retryable', async () => {
  const [first, second] = [await replica(), await replica()];
  const { lost, release } = await hold(first.locks, 'kept');
  await server.kill();
  await expect(second.locks.run('kept', vi.fn())).rejects.toMatchObject({ code: 'unavailable' });
  await server.restart();
  await waitFor(async () => (await second.locks.tryRun('kept', () => 'ran')) === undefined);
  expect([await second.redis.exists('lock:kept'), lost.aborted]).toEqual([1, false]);
  release();
});
