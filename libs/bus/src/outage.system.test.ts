import { afterAll, beforeAll, expect, test } from 'vitest';
import { schedulerCalls } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { ConfiguredCluster, fakeSandbox, waitFor } from '@offshoot/testing';
import * as z from 'zod';
import { Bus } from './bus';
import { consumeEvents, openEventStream, publishEvent, type EventConsumer } from './events';

const echo = { name: schedulerCalls.review.name, request: z.string(), result: z.string() };
const log = createLogger('test', 'fatal');
const cluster = new ConfiguredCluster();
const served: string[] = [];
const events = new Set<string>();
let [scheduler, store]: Bus[] = [];
let consumer: EventConsumer;

function open(name: string, more = {}) {
  const env = cluster.env(name);
  const login = { user: name, password: env.OFFSHOOT_NATS_PASSWORD };
  return Bus.connect({
    url: env.OFFSHOOT_NATS_URL!,
    ...login,
    name,
    timeoutScale: 0.3,
    log,
    ...more,
  });
}

beforeAll(async () => {
  await cluster.init({ tls: false });
  // They wait for a server that is not there yet.
  const opening = Promise.all([open('scheduler'), open('snapshot-store')]);
  await cluster.startNats();
  [scheduler, store] = await opening;
  scheduler.serve(
    echo,
    (text) => (served.push(text), text === 'slow' ? new Promise(() => {}) : text),
  );
  await openEventStream(scheduler);
  consumer = await consumeEvents(store, 'snapshot-store', log, async ({ sandbox }) => {
    events.add(sandbox.id);
  });
});
afterAll(async () => {
  await consumer?.stop();
  await scheduler?.drain(0);
  await Promise.all([scheduler?.close(), store?.close()]);
  await cluster.stop();
});

const FAULTS = {
  killed: [() => cluster.end('nats-0'), () => cluster.startNats()],
  stopped: [() => cluster.end('nats-0', 'SIGINT'), () => cluster.startNats()],
  frozen: [() => cluster.signal('nats-0', 'SIGSTOP'), () => cluster.signal('nats-0', 'SIGCONT')],
};

test.each(Object.entries(FAULTS))(
  'while NATS is %s, calls fail and may be retried; then calls and events go on',
  async (id, [begin, end]) => {
    const retryable = { code: 'unavailable', retryable: true };
    await waitFor(() => store.call(echo, ''));
    const inFlight = store.call(echo, 'slow').catch((error) => error);
    await waitFor(() => served.at(-1) === 'slow');
    await begin();
    expect(await inFlight).toMatchObject(retryable);
    await waitFor(() => !store.connected && !scheduler.connected);
    await expect(store.call(echo, 'refused')).rejects.toMatchObject(retryable);
    await end();

    expect(await waitFor(() => store.call(echo, id))).toBe(id);
    expect(served).not.toContain('refused');
    const event = { version: 1, type: 'paused', sandbox: fakeSandbox({ id }), run: null } as const;
    await waitFor(() => publishEvent(scheduler.nats, event, undefined));
    await waitFor(() => events.has(id));
  },
);

test('a call that its user may not make fails with the reason', async () => {
  await expect(store.call(schedulerCalls.pickNode, {})).rejects.toThrow(
    'NATS does not let the user snapshot-store publish to _offshoot.scheduler.',
  );
});

test('a wrong password, and a server without TLS, are not waited for', async () => {
  await expect(open('metering', { password: 'wrong' })).rejects.toThrow('user or password');
  const url = cluster.env('metering').OFFSHOOT_NATS_URL!.replace('nats:', 'tls:');
  await expect(open('metering', { url })).rejects.toThrow('NATS offers no TLS');
});
