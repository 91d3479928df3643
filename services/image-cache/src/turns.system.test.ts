import { Locks } from '@offshoot/redis';
import { waitFor } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, expect, test, vi } from 'vitest';
import { unwatched } from './progress';
import { useTestReplicas } from './test-replicas';
import { Turns } from './turns';

const servers = useTestReplicas({ beforeAll, afterAll, afterEach });
const { signal } = unwatched;

async function replica(id) {
  const { redis, kill } = await servers.join(id);
  return { turns: new Turns(new Locks(redis, 'turn:', 600_000)), kill };
}

test("a replica waits for another's turn, says so, and may give up", async () => {
  const [a, b] = [await replica('a'), await replica('b')];
  const release = await a.turns.take('image', signal);
  const [work, onWait, cancel] = [vi.fn(async () => 'done'), vi.fn(), new AbortController()];
  const cancelled = b.turns.run('image', cancel.signal, work, onWait);
  const waiting = b.turns.run('image', signal, work);
  await waitFor(() => onWait.mock.calls.length > 0);
  cancel.abort(new Error('cancelled'));
  await expect(cancelled).rejects.toThrow('cancelled');
  expect(work).not.toHaveBeenCalled();
  release();
  expect([await waiting, work.mock.calls.length]).toEqual(['done', 1]);
});

test('without Redis, a replica goes on alone', async () => {
  const { turns, kill } = await replica('a');
  await kill();
  expect(await turns.run('image', signal, async () => 'done')).toBe('done');
});
