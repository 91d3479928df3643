import fc from 'fast-check';
import { connect } from 'nats';
import { expect, onTestFinished, test } from 'vitest';
import { Bus, consumeEvents, publishEvent } from '@offshoot/bus';
import { createLogger } from '@offshoot/telemetry';
import { fakeSandbox, startNats, waitFor } from '@offshoot/testing';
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
  const ledger = await Ledger.open({ nats, streamReplicas: 1 });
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

test('two replicas keep one ledger through a loss, a move, and a restart of NATS', async () => {
  const server = await startNats();
  onTestFinished(() => server.stop());
  const log = createLogger('test', 'fatal');
  const replicas = await Promise.all(
    [1, 2].map(async () => {
      const bus = await Bus.connect({ url: server.url, name: 'metering', timeoutScale: 1, log });
      const ledger = await Ledger.open(bus);
      const events = await consumeEvents(bus.nats, 'metering', log, (event) =>
        ledger.record(event),
      );
      onTestFinished(() => events.stop().then(() => bus.close()));
      return { bus, ledger };
    }),
  );
  const life = [
    ['running', 'node-1', { number: 2, startedAt: at(0), endedAt: null }],
    ['lost', 'node-1', { number: 2, startedAt: at(0), endedAt: at(10) }],
    ['running', 'node-1', { number: 4, startedAt: at(30), endedAt: null }],
    ['paused', 'node-1', { number: 4, startedAt: at(30), endedAt: at(35) }],
    ['running', 'node-2', { number: 6, startedAt: at(36), endedAt: null }],
    ['deleted', 'node-2', { number: 6, startedAt: at(36), endedAt: at(38) }],
  ];
  const eventsOf = (id) =>
    life.map(([type, nodeId, run], n) => ({
      version: 1,
      type,
      run,
      sandbox: fakeSandbox({ id, nodeId, sequence: n + 2 }),
    }));
  const usage = (id?) =>
    Promise.all(replicas.map(({ ledger }) => ledger.usage('default', id, new Date(1e6))));
  const onBoth = (runningSeconds, sandboxes) => replicas.map(() => ({ runningSeconds, sandboxes }));

  await Promise.all(
    replicas.flatMap(({ ledger }) => eventsOf('raced').map((event) => ledger.record(event))),
  );
  expect(await usage('raced')).toEqual(onBoth(17, 1));

  // The first run's end is late, and meanwhile it counts only up to the second's start.
  const [first, late, ...rest] = eventsOf('late');
  for (const event of [first, ...rest]) await replicas[0].ledger.record(event);
  expect(await usage('late')).toEqual(onBoth(37, 1));

  await server.restart();
  for (const event of [late, ...eventsOf('after').reverse()]) {
    await waitFor(() => publishEvent(replicas[0].bus.nats, event, undefined));
  }
  await waitFor(async () => expect(await usage()).toEqual(onBoth(3 * 17, 3)));
});
