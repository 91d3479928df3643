import { OffshootError } from '@offshoot/contracts';
import { openRedis } from '@offshoot/redis';
import { createLogger } from '@offshoot/telemetry';
import { startRedis, waitFor } from '@offshoot/testing';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { Idempotency } from './idempotency';

let server;
beforeAll(async () => void (server = await startRedis()));
afterAll(() => server.stop());

async function gateway() {
  const redis = await openRedis(server.url, 1, createLogger('test', 'fatal'));
  onTestFinished(() => redis.disconnect());
  // The shorter turn spares the wait for a dead gateway's.
  const idempotency = new Idempotency(redis, 0.5);
  const once = (key, run, fingerprint = 'same') =>
    idempotency.once({ project: 'p', key, fingerprint }, run);
  return { redis, once };
}

test('twins that reach two gateways at once run once, and another request is refused meanwhile', async () => {
  const [first, second] = [await gateway(), await gateway()];
  let finish;
  const run = vi.fn(() => new Promise((resolve) => (finish = resolve)));
  const twins = [first, second, first, second].map(({ once }) => once('twins', run));
  await waitFor(() => run.mock.calls.length > 0);
  for (const { once } of [first, second]) {
    await expect(once('twins', run, 'other')).rejects.toMatchObject({
      code: 'idempotency_conflict',
    });
  }
  // Work may take many turns.
  const renewals = [first, second].map(({ redis }) => vi.spyOn(redis, 'eval'));
  const isRenewal = (call) => call.at(-1) === call.at(-2);
  await waitFor(() => renewals.flatMap(({ mock }) => mock.calls).filter(isRenewal).length > 5);
  finish({ id: 1 });
  expect(await Promise.all(twins)).toEqual(Array(4).fill({ id: 1 }));
  expect(run).toHaveBeenCalledOnce();
});

test('after a failure, or the death of its gateway, a retry runs under the same operation id', async () => {
  const [first, second] = [await gateway(), await gateway()];
  const run = vi
    .fn(async () => 'done')
    .mockRejectedValueOnce(new OffshootError('unavailable', 'away'))
    .mockReturnValueOnce(new Promise(() => undefined));
  await expect(second.once('retried', run)).rejects.toThrow('away');
  void first.once('retried', run);
  await waitFor(() => run.mock.calls.length === 2);
  first.redis.disconnect();
  expect(await second.once('retried', run)).toBe('done');
  expect(new Set(run.mock.calls.flat()).size).toBe(1);
});

test('a first try waits for one round trip to Redis, with one write', async () => {
  const { redis, once } = await gateway();
  const sent = vi.spyOn(redis, 'sendCommand');
  const names = () => sent.mock.calls.map(([{ name }]) => name);
  const answer = once('first', async () => names());
  expect(names()).toEqual(['set', 'get']);
  expect(await answer).toEqual(['set', 'get']);
});
