import { randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { request } from 'node:http';
import { json } from 'node:stream/consumers';
import { connect, headers, type NatsConnection } from 'nats';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { api } from '@offshoot/contracts';
import {
  referenceErrors,
  startStack,
  startTraceCollector,
  waitFor,
  type Stack,
  type TraceCollector,
} from '@offshoot/testing';

// The two doors as any client sees them, with no SDK.
let stack: Stack;
let collector: TraceCollector;
let nats: NatsConnection;

const bodyOf = (body: any) =>
  typeof body === 'string' || Buffer.isBuffer(body) ? body : JSON.stringify(body);
const withKey = (more: object) =>
  Object.entries({ Authorization: `Bearer ${stack.variables.OFFSHOOT_API_KEY}`, ...more }).filter(
    ([, value]) => value,
  );

/** Every reply in this file must also be what the door's reference says. */
function asDocumented(reference: 'openapi' | 'asyncapi', name: string, reply: any) {
  const type = name.replace(/(?:^|\.)(.)/g, (_, first) => first.toUpperCase());
  expect(referenceErrors(reference, reply.ok ? `${type}Reply` : 'Failure', reply)).toEqual([]);
  return reply;
}

async function overNats(name: string, body: any, more = {}) {
  const sent = headers();
  for (const [header, value] of withKey(more)) sent.set(header, value);
  const options = { headers: sent, timeout: 300_000 };
  const reply = await nats.request(`offshoot.v1.${name}`, bodyOf(body), options);
  return asDocumented('asyncapi', name, reply.json());
}

async function overHttp(name: string, body: any, more = {}) {
  const url = `${stack.variables.OFFSHOOT_URL}/v1/${name.replace('.', '/')}`;
  const response = await fetch(url, { method: 'POST', headers: withKey(more), body: bodyOf(body) });
  const reply: any = await response.json();
  expect(response.ok).toBe(reply.ok);
  return asDocumented('openapi', name, reply);
}

async function resultOf(...request: Parameters<typeof overNats>) {
  const reply = await overNats(...request);
  expect(reply).toMatchObject({ ok: true });
  return reply.result;
}

const failure = (code: string, message: RegExp) => ({
  ok: false,
  error: { code, message: expect.stringMatching(message), retryable: false },
});

beforeAll(async () => {
  collector = await startTraceCollector();
  stack = await startStack({ env: collector.env });
  const { OFFSHOOT_NATS_URL, OFFSHOOT_NATS_USER, OFFSHOOT_NATS_PASSWORD, OFFSHOOT_NATS_INBOX } =
    stack.variables;
  nats = await connect({
    servers: OFFSHOOT_NATS_URL,
    user: OFFSHOOT_NATS_USER,
    pass: OFFSHOOT_NATS_PASSWORD,
    inboxPrefix: OFFSHOOT_NATS_INBOX,
  });
});
afterEach(() => stack.deleteAll());
afterAll(async () => {
  await nats?.close();
  await stack?.stop();
  collector?.close();
});

test('one trace follows a cold start from the caller through every service to the guest', async () => {
  const [traceId, callerSpan] = [randomBytes(16).toString('hex'), randomBytes(8).toString('hex')];
  await resultOf(
    'sandbox.create',
    { template: 'base' },
    { traceparent: `00-${traceId}-${callerSpan}-01` },
  );
  await waitFor(() => {
    const spans = collector.trace(traceId);
    expect(spans.map(({ service, name }) => `${service}: ${name}`)).toEqual(
      expect.arrayContaining([
        'gateway: gateway.sandbox.create',
        'scheduler: scheduler.sandbox.create',
        'snapshot-store: snapshot-store.resolve',
        'scheduler: record starting',
        ...['boot guest', 'guest stall', 'expose layers'].map((step) => `vm-host: ${step}`),
        ...['take VMM', 'restore guest', 'guest hello'].map((step) => `vm-host: ${step}`),
        'snapshot-store: snapshot-store.claim-boot',
        'scheduler: record running',
        'metering: metering.on-running',
      ]),
    );
    const ids = new Set(spans.map(({ spanId }) => spanId));
    const roots = spans.filter(({ parentSpanId }) => !ids.has(parentSpanId!));
    expect(roots).toMatchObject([{ service: 'gateway', parentSpanId: callerSpan }]);
  });
});

describe.each([
  ['NATS', overNats],
  ['HTTP', overHttp],
])('over %s', (_door, send) => {
  test('every operation needs the key, and refuses an unknown field by name', async () => {
    for (const name of Object.keys(api)) {
      expect(await send(name, {}, { Authorization: '' })).toEqual(
        failure('unauthenticated', /no API key/),
      );
      expect(await send(name, {}, { Authorization: 'Bearer guess' })).toEqual(
        failure('unauthenticated', /wrong/),
      );
      expect(await send(name, { surprise: 1 })).toEqual(
        failure('invalid_request', /unknown field "surprise"/),
      );
    }
  });

  test.each([
    ['sandbox.explode', {}, 'not_found', /no operation "sandbox.explode"/],
    ['sandbox.create', { template: 'nope' }, 'not_found', /no template "nope"/],
    ['sandbox.create', '{"template": ', 'invalid_request', /not valid JSON/],
    [
      'sandbox.create',
      Buffer.from('{"template":"\xff"}', 'latin1'),
      'invalid_request',
      /not valid JSON/,
    ],
    ['sandbox.create', '[]', 'invalid_request', /expected object/],
    [
      'sandbox.create',
      `${'['.repeat(200_000)}${']'.repeat(200_000)}`,
      'invalid_request',
      /nested more than 64/,
    ],
    ['sandbox.create', { template: 'x'.repeat(800_000) }, 'too_large', /786432 bytes/],
    ['sandbox.create', { template: 'base', memoryMib: 64 }, 'invalid_request', /memoryMib/],
    ['sandbox.create', { template: 'base', memoryMib: 262_144 }, 'no_capacity', /too little/],
    ['sandbox.create', { template: 'base', env: { 'A=B': '' } }, 'invalid_request', /env.A=B/],
    ['sandbox.get', { id: 'nope' }, 'not_found', /no sandbox "nope"/],
    ['sandbox.exec', { id: '*.> \r\n', argv: ['true'] }, 'not_found', /no sandbox/],
    ['sandbox.exec', { id: 'x', argv: [] }, 'invalid_request', /argv/],
    ['sandbox.exec', { id: 'x', argv: ['a\0b'] }, 'invalid_request', /argv.0.*NUL/],
    ['sandbox.fork', { id: 'x', count: 101 }, 'invalid_request', /count.*100/],
    ['sandbox.fork', { id: 'x', count: 0 }, 'invalid_request', /count/],
    ['sandbox.resume', { id: 'x', queueMs: 600_001 }, 'invalid_request', /queueMs/],
    ['sandbox.fork', { id: 'x', checkpointEveryMs: 999 }, 'invalid_request', /checkpointEveryMs/],
    ['node.drain', { id: '*.> ' }, 'not_found', /no node/],
    [
      'file.write',
      { id: 'x', path: 'f', data: '!', encoding: 'base64' },
      'invalid_request',
      /data.*base64/,
    ],
    ['template.delete', { name: 'base' }, 'permission_denied', /built in/],
  ])('%s with bad input %# gets a typed error', async (name, body, code, message) => {
    expect(await send(name, body)).toEqual(failure(code, message));
    expect((await send('sandbox.list', '')).result.sandboxes).toEqual([]);
  });

  test('the main job works, also from a file saved with a BOM and CRLF', async () => {
    const made = await send('sandbox.create', '\uFEFF{\r\n  "template": "base"\r\n}\r\n');
    const { id } = made.result;
    const exec = await send('sandbox.exec', { id, argv: ['echo', '$HOME', '`x` é'] });
    expect(exec.result).toMatchObject({ outcome: 'exited', exitCode: 0, stdout: '$HOME `x` é\n' });
    expect(await send('sandbox.resume', { id })).toEqual(
      failure('wrong_state', /is running, not paused/),
    );
    expect((await send('sandbox.fork', { id, count: 2 })).result.sandboxes).toHaveLength(2);
    expect((await send('sandbox.pause', { id })).result.state).toBe('paused');
    expect(await send('sandbox.pause', { id })).toEqual(
      failure('wrong_state', /is paused, not running/),
    );
    expect((await send('sandbox.delete', { id })).result.state).toBe('deleted');
    expect(await send('sandbox.delete', { id })).toEqual(failure('not_found', /was deleted/));
  });
});

test('an HTTP client that offers another protocol is served all the same', async () => {
  const offer = { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c', 'http2-settings': '' };
  const sent = request(`${stack.variables.OFFSHOOT_URL}/v1/sandbox/get`, {
    method: 'POST',
    headers: Object.fromEntries(withKey(offer)),
  }).end('{"id":"nope"}');
  expect(await json((await once(sent, 'response'))[0])).toEqual(failure('not_found', /no sandbox/));
});

describe('an Idempotency-Key', () => {
  /** Sends one request twice at once and once after, through both doors. */
  async function thrice(name: string, body: object) {
    const key = { 'idempotency-KEY': randomUUID() };
    const [first, second] = await Promise.all([
      overNats(name, body, key),
      overHttp(name, body, key),
    ]);
    expect(first).toMatchObject({ ok: true });
    expect([second, await overNats(name, body, key)]).toEqual([first, first]);
    return first.result;
  }

  test('makes every changing call run once', async () => {
    const { id } = await thrice('sandbox.create', { template: 'base' });
    await thrice('sandbox.exec', { id, script: 'echo exec >>log; sleep 0.3; echo $RANDOM' });
    const { commandId } = await thrice('command.start', {
      id,
      script: 'cat >>log',
      openStdin: true,
    });
    await thrice('command.write', { id, commandId, data: 'input\n', close: true });
    await resultOf('command.read', { id, commandId, until: 'end', waitMs: 60_000 });
    await thrice('file.write', { id, path: 'log', data: 'append\n', append: true });
    await thrice('file.move', { id, from: 'log', to: 'moved' });
    expect(await stack.sh(id, 'cat moved')).toBe('exec\ninput\nappend');
    await thrice('file.remove', { id, path: 'moved' });

    await thrice('sandbox.timeout', { id, timeoutMs: 600_000 });
    await thrice('sandbox.fork', { id, count: 2 });
    await thrice('sandbox.snapshot', { id, name: 'once' });
    await thrice('sandbox.pause', { id });
    expect((await thrice('sandbox.resume', { id })).epoch).toBe(2);
    expect((await resultOf('sandbox.list', {})).sandboxes).toHaveLength(3);
    await thrice('template.delete', { name: 'once' });
    await thrice('sandbox.delete', { id });
  });

  test('lets a failed call be tried again, and replays a large exec without its guest', async () => {
    const id = await stack.create();
    const move = () => overNats('file.move', { id, from: 'a', to: 'b' }, { 'Idempotency-Key': id });
    expect(await move()).toEqual(failure('not_found', /a/));
    const key = { 'Idempotency-Key': randomUUID() };
    const exec = () => resultOf('sandbox.exec', { id, script: 'seq 30000 | tee a' }, key);
    const first = await exec();
    expect(first).toMatchObject({ truncated: false, stdoutBytes: first.stdout.length });
    expect(await move()).toMatchObject({ ok: true });
    await resultOf('sandbox.delete', { id });
    expect(await exec()).toEqual({
      ...first,
      stdout: first.stdout.slice(0, 32_768),
      truncated: true,
    });
  });

  test('is refused for another request, but not for the same one written differently', async () => {
    const key = { 'Idempotency-Key': randomUUID() };
    const made = await overNats(
      'sandbox.create',
      { template: 'base', labels: { a: '1', b: '2' } },
      key,
    );
    expect(
      await overNats('sandbox.create', { labels: { b: '2', a: '1' }, template: 'base' }, key),
    ).toEqual(made);
    expect(await overNats('sandbox.create', { template: 'base' }, key)).toEqual(
      failure('idempotency_conflict', /different request/),
    );
  });
});

test('racing pause, fork, resume and delete leave a sandbox in one valid state', async () => {
  const orders = [
    ['pause', 'fork', 'resume', 'pause', 'fork', 'resume', 'resume'],
    ['fork', 'pause', 'pause', 'resume', 'fork', 'pause'],
    ['pause', 'resume', 'fork', 'delete', 'pause', 'fork', 'resume', 'delete'],
    ['delete', 'fork', 'pause', 'resume'],
  ];
  for (const order of orders) {
    const id = await stack.create();
    await resultOf('file.write', { id, path: 'mark', data: id });
    const replies = await Promise.all(
      order.map((verb, n) => (n % 2 ? overHttp : overNats)(`sandbox.${verb}`, { id })),
    );
    const wins = (verb: string) => replies.filter((reply, n) => reply.ok && order[n] === verb);
    for (const { error } of replies.filter((reply) => !reply.ok))
      expect(error.code).toMatch(/^(wrong_state|not_found)$/);

    const { sandboxes } = await resultOf('sandbox.list', {});
    const paused = wins('pause').length - wins('resume').length;
    expect([0, 1]).toContain(paused);
    expect(wins('delete')).toHaveLength(order.includes('delete') ? 1 : 0);
    const expected = order.includes('delete') ? undefined : ['running', 'paused'][paused];
    expect(sandboxes.find((each: any) => each.id === id)?.state).toBe(expected);
    expect(sandboxes.filter((each: any) => each.id !== id)).toHaveLength(wins('fork').length);
    for (const each of sandboxes) {
      if (each.state === 'paused') await resultOf('sandbox.resume', { id: each.id });
      expect(atob((await resultOf('file.read', { id: each.id, path: 'mark' })).data)).toBe(id);
    }
    await stack.deleteAll();
    await waitFor(async () => (await resultOf('node.list', {})).nodes[0].sandboxes === 0);
  }
});

test('events announce each change once, and usage counts running time alone', async () => {
  const events: any[] = [];
  const subscription = nats.subscribe('offshoot.events.v1.default.>', {
    callback: (_error, message) => events.push(message.json()),
  });
  await nats.flush();
  const id = await stack.create();
  for (const verb of ['pause', 'resume', 'pause', 'delete'])
    await resultOf(`sandbox.${verb}`, { id });
  const own = () => events.filter(({ sandbox }) => sandbox.id === id);
  await waitFor(() =>
    expect(own().map(({ type }) => type)).toEqual([
      'running',
      'paused',
      'running',
      'paused',
      'deleted',
    ]),
  );
  subscription.unsubscribe();
  expect(own().flatMap((event) => referenceErrors('asyncapi', 'LifecycleEvent', event))).toEqual(
    [],
  );

  const runs = own().flatMap(({ run }) =>
    run?.endedAt ? [Date.parse(run.endedAt) - Date.parse(run.startedAt)] : [],
  );
  expect(runs).toHaveLength(2);
  const runningSeconds = (runs[0]! + runs[1]!) / 1000;
  expect(runningSeconds).toBeGreaterThan(0);
  await waitFor(async () =>
    expect(await resultOf('usage.get', { sandboxId: id })).toMatchObject({
      runningSeconds,
      sandboxes: 1,
    }),
  );
  expect((await resultOf('usage.get', {})).runningSeconds).toBeGreaterThanOrEqual(runningSeconds);
  expect(await resultOf('usage.get', { sandboxId: '*' })).toMatchObject({
    runningSeconds: 0,
    sandboxes: 0,
  });
});

test('a fork makes 100 children, each its own, and a list pages through them', async () => {
  const id = await stack.create();
  await stack.sh(id, 'echo shared >/dev/shm/mark');
  const { sandboxes } = await resultOf('sandbox.fork', { id, count: 100 });
  const read = async (id: string, path: string) =>
    atob((await resultOf('file.read', { id, path })).data);
  const each = (path: string) => Promise.all(sandboxes.map((child: any) => read(child.id, path)));
  expect(new Set(await each('/proc/sys/kernel/random/uuid')).size).toBe(100);
  expect(new Set(await each('/dev/shm/mark'))).toEqual(new Set(['shared\n']));

  const listed = [];
  for (let after; after !== null;) {
    const page = await resultOf('sandbox.list', { limit: 40, after });
    listed.push(page.sandboxes.map((sandbox: any) => sandbox.id));
    after = page.next;
  }
  expect(listed.map((page) => page.length)).toEqual([40, 40, 21]);
  expect(new Set(listed.flat()).size).toBe(101);
});

test('each service is its own process, says that it is ready, and guards its bulk routes', async () => {
  const names = ['gateway', 'scheduler', 'vm-host-1', 'snapshot-store', 'image-cache', 'metering'];
  const services = await Promise.all(names.map((name) => stack.ready(name)));
  expect(new Set(services.map(({ pid }) => pid)).size).toBe(6);
  for (const { url } of services) {
    expect([(await fetch(`${url}/healthz`)).status, (await fetch(`${url}/readyz`)).status]).toEqual(
      [200, 200],
    );
  }
  const file = '/v1/file/content?id=x&path=/etc/hosts';
  expect((await fetch(`${services[0]!.url}${file}`)).status).toBe(401);
  for (const url of [`${services[2]!.url}${file}`, `${services[4]!.url}/v1/blobs/x`]) {
    expect((await fetch(url, { headers: withKey({}) })).status).toBe(401);
  }
});
