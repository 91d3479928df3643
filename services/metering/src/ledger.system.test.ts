import fc from 'fast-check';
import { connect } from 'nats';
import { expect, onTestFinished, test } from 'vitest';
import { fakeSandbox, startNats } from '@offshoot/testing';
import { Ledger } from './ledger';

const at = (seconds: number) => new Date(seconds * 1000).toISOString();
/** Runs of 10 s and 2.5 s, and one that began at 100 s and goes on. */
const runs = [
  { number: 2, startedAt: at(0), endedAt: null },
  { number: 2, startedAt: at(0), endedAt: at(10) },
  { number: 6, startedAt: at(50), endedAt: null },
  { number: 6, startedAt: at(50), endedAt: at(52.5) },
  { number: 10, startedAt: at(100), endedAt: null },
];

test('events in any order, and any number of times, give the same usage', async () => {
  const server = await startNats();
  onTestFinished(() => server.stop());
  const nats = await connect({ servers: server.url });
  onTestFinished(() => nats.close());
  const ledger = await Ledger.open(nats);
  const usage = (project: string, id?: string, now = 101) =>
    ledger.usage(project, id, new Date(now * 1000));
  expect(await usage('default')).toEqual({ runningSeconds: 0, sandboxes: 0 });

  const orders = fc.sample(fc.shuffledSubarray([...runs, ...runs], { minLength: 10 }), {
    seed: 1,
    numRuns: 20,
  });
  for (const [n, order] of orders.entries()) {
    const sandbox = fakeSandbox({ id: `s${n}` });
    for (const run of order) await ledger.record({ version: 1, type: 'running', sandbox, run });
    expect(await usage('default', sandbox.id)).toEqual({ runningSeconds: 13.5, sandboxes: 1 });
  }
  expect(await usage('default')).toEqual({ runningSeconds: 270, sandboxes: 20 });
  expect((await usage('default', 's0', 0)).runningSeconds).toBe(12.5);
  expect(await usage('another')).toEqual({ runningSeconds: 0, sandboxes: 0 });
});
