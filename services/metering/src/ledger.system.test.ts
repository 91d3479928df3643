import fc from 'fast-check';
import { connect } from 'nats';
import { expect, onTestFinished, test } from 'vitest';
import { Bus, consumeEvents, publishEvent } from '@offshoot/bus';
import { createLogger } from '@offshoot/telemetry';
import { fakeSandbox, startNats, waitFor } from '@offshoot/testing';
import { Ledger } from './ledger';
import { Rates } from './rates';
import { Usage } from './usage';

const usageAt = (ledger, now = () => 0) =>
  new Usage(ledger, new Rates(ledger), {
    current: async () => ({
      nowMs: now(),
      handledUntilMs: Infinity,
      lastHeardMs: new Map(),
      eras: [],
    }),
  });

async function timeOf(ledger, project, sandboxId, nowMs) {
  const { total } = await usageAt(ledger, () => nowMs).report(project, {
    allProjects: false,
    sandboxId,
  });
  return { runningSeconds: total.runningSeconds, sandboxes: total.sandboxes };
}

async function openLedger() {
  const server = await startNats();
  onTestFinished(() => server.stop());
  const nats = await connect({ servers: server.url });
  onTestFinished(() => nats.close());
  return Ledger.open({ nats, streamReplicas: 1 });
}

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
  const ledger = await openLedger();
  const usage = (project: string, id?: string, now = 101) =>
    timeOf(ledger, project, id, now * 1000);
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
      const events = await consumeEvents(bus, 'metering', log, (event) => ledger.record(event));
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
    Promise.all(replicas.map(({ ledger }) => timeOf(ledger, 'default', id, 1e6)));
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

test("the month's spend, which is kept up as entries come, agrees with a report of thousands", async () => {
  const ledger = await openLedger();
  const usage = usageAt(ledger, () => 7200_000);
  const record = (n, endedAt) =>
    ledger.record({
      version: 1,
      type: 'running',
      sandbox: fakeSandbox({ id: `s${n}` }),
      run: { number: 2, startedAt: at(0), endedAt },
    });
  const all = (endedAt) => Promise.all(Array.from({ length: 2000 }, (_, n) => record(n, endedAt)));
  await all(null);
  expect(await usage.spent('default')).toBe('36');
  await Promise.all([all(at(600)), usage.spent('default'), usage.spent('default')]);
  expect(await usage.spent('default')).toBe('3');
  const { total } = await usage.report('default', { allProjects: false });
  expect(total).toMatchObject({ costUsd: '3', sandboxes: 2000 });
  expect(await usage.spent('another')).toBe('0');
});

test('a rate card is added once for each operation, and keeps the prices that it does not name', async () => {
  const rates = new Rates(await openLedger());
  const [first, again] = await Promise.all(
    [1, 2].map(() => rates.set({ vcpuHourUsd: '0.010' }, 'a')),
  );
  expect(again).toEqual(first);
  await rates.set({ storageGibMonthUsd: '0' }, 'b');
  expect(await rates.list()).toMatchObject([
    { vcpuHourUsd: '0.006', storageGibMonthUsd: '0.02' },
    { vcpuHourUsd: '0.01', storageGibMonthUsd: '0.02' },
    { vcpuHourUsd: '0.01', storageGibMonthUsd: '0' },
  ]);
  const size = { vcpus: 1, memoryMib: 512, hourUsd: '1' };
  await expect(rates.set({ sizes: [size, size] }, 'c')).rejects.toThrow('1x512 is listed twice');
});
