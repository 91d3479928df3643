import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, request, type IncomingMessage, type ServerResponse } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { inspect } from 'node:util';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { UnusableError } from '@offshoot/service';
import { startS3, waitFor } from '@offshoot/testing';
import { checkObjectStore, openObjectStore } from '../open';

let s3: Awaited<ReturnType<typeof startS3>>;
beforeAll(async () => void (s3 = await startS3()));
afterAll(() => s3?.stop());

type Answer = { status: number; headers: IncomingMessage['headers']; body: Buffer };
interface Exchange {
  method: string;
  url: URL;
  body: Buffer;
  response: ServerResponse;
  /** Asks the real S3. */
  forward(body?: Buffer): Promise<Answer>;
}
type Fault = (exchange: Exchange) => unknown;

const reply = (response: ServerResponse, { status, headers, body }: Answer) =>
  response.writeHead(status, headers).end(body);
const pass: Fault = async ({ forward, response }) => reply(response, await forward());
const refuse =
  (status: number, code: string): Fault =>
  ({ response }) =>
    response.writeHead(status).end(`<Error><Code>${code}</Code></Error>`);
const flipped = (bytes: Buffer) => Buffer.from(bytes).fill(~bytes.at(-1), bytes.length - 1);
const halfAnswer =
  (then: (response: ServerResponse) => unknown): Fault =>
  async ({ forward, response }) => {
    const { status, headers, body } = await forward();
    if (body.length < 2) return then(response);
    response.writeHead(status, headers);
    response.write(body.subarray(0, body.length >> 1), () => then(response));
  };

const FAULTS = {
  reset: ({ response }) => response.socket.resetAndDestroy(),
  500: refuse(500, 'InternalError'),
  SlowDown: refuse(503, 'SlowDown'),
  'a lost answer': ({ forward, response }) => forward().then(() => response.destroy()),
  'a truncated answer': halfAnswer((response) => response.destroy()),
  'a flipped byte': async ({ method, body, forward, response }) =>
    reply(response, await forward(method === 'PUT' ? flipped(body) : body)),
} satisfies Record<string, Fault>;

/** A store whose requests go to the real S3 by way of `proxy.fault`. */
async function setUp(patience = {}) {
  const proxy = { fault: pass, seen: [] as Exchange[], connections: 0 };
  const server = createServer(async (incoming, response) => {
    const { method, headers, url } = incoming;
    const body = await buffer(incoming).catch(() => null);
    if (!body) return;
    const forward = async (sent = body) => {
      const outgoing = request(s3.env.OFFSHOOT_S3_ENDPOINT + url, { method, headers }).end(sent);
      const [answer] = await once(outgoing, 'response');
      return { status: answer.statusCode, headers: answer.headers, body: await buffer(answer) };
    };
    const exchange = { method, url: new URL(url, 'http://s3'), body, response, forward };
    proxy.seen.push(exchange);
    await Promise.resolve(proxy.fault(exchange)).catch(() => response.destroy());
  }).on('connection', () => proxy.connections++);
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close().closeAllConnections());
  const direct = { ...s3.env, OFFSHOOT_STORE_URL: `${s3.url}/${randomUUID()}` };
  const OFFSHOOT_S3_ENDPOINT = `http://127.0.0.1:${(server.address() as any).port}`;
  const open = () =>
    openObjectStore({ ...direct, OFFSHOOT_S3_ENDPOINT }, { backOffMs: 1, ...patience });
  return { proxy, open, store: open(), real: openObjectStore(direct) };
}

const sourceOf = (bytes: Buffer) => ({
  sizeBytes: bytes.length,
  sha256: createHash('sha256').update(bytes).digest('hex'),
  async *read(offset: number, length: number) {
    yield bytes.subarray(offset, offset + length);
  },
});
const partOf = ({ url }: Exchange) => Number(url.searchParams.get('partNumber'));
const partsSent = (seen: Exchange[]) => seen.splice(0).map(partOf).filter(Boolean).sort();
const MIB = 2 ** 20;
const small = randomBytes(300_000);
const threeParts = randomBytes(17 * MIB);

test.each(Object.entries(FAULTS))('every call rides out %s', async (_name, fault) => {
  const { proxy, store, real } = await setUp();
  const tried = new Set<string>();
  proxy.fault = (exchange) => {
    const what = `${exchange.method} ${exchange.url}`;
    return tried.has(what) ? pass(exchange) : (tried.add(what), fault(exchange));
  };
  const afresh = <T>(call: () => Promise<T>) => (tried.clear(), call());
  await store.put('f/small', small);
  await store.putFrom('f/large', sourceOf(threeParts.subarray(8 * MIB)));
  expect((await real.get('f/large')).equals(threeParts.subarray(8 * MIB))).toBe(true);
  expect((await afresh(() => store.get('f/small'))).equals(small)).toBe(true);
  const range = await buffer(await afresh(() => store.read('f/small', 5, 250_000)));
  expect(range.equals(small.subarray(5, 250_005))).toBe(true);
  expect(await afresh(() => store.size('f/small'))).toBe(small.length);
  await store.delete('f/small');
  expect(await store.list('f')).toEqual(['f/large']);
});

test.each([
  ['SlowDown', FAULTS.SlowDown, 'unavailable', 5],
  ['damage', FAULTS['a flipped byte'], 'corrupt', 5],
  ['a full store', refuse(507, 'XMinioStorageFull'), 'no_space', 1],
  ['a refusal', refuse(403, 'AccessDenied'), 'permission_denied', 1],
])('lasting %s fails a put, which stores nothing', async (_name, fault, code, requests) => {
  const { proxy, store, real } = await setUp();
  proxy.fault = fault;
  await expect(store.put('x', small)).rejects.toMatchObject({ code });
  expect([proxy.seen.length, await real.size('x')]).toEqual([requests, null]);
});

test('a damaged download is fetched again, and is never returned', async () => {
  const { proxy, store, real } = await setUp();
  await real.put('x', small);
  let damages = 2;
  proxy.fault = async ({ forward, response }) => {
    const answer = await forward();
    reply(response, damages-- > 0 ? { ...answer, body: flipped(answer.body) } : answer);
  };
  expect((await store.get('x')).equals(small)).toBe(true);
  damages = Infinity;
  await expect(store.get('x')).rejects.toMatchObject({ code: 'corrupt' });
});

test.each([
  ['silence', () => undefined],
  ['a stalled body', halfAnswer(() => undefined)],
])('%s ends at the deadline', async (_name, fault) => {
  const { proxy, store, real } = await setUp({ silenceMs: 100, attempts: 1 });
  await real.put('f/x', small);
  proxy.fault = fault;
  const read = async () => buffer(await store.read('f/x', 0, small.length));
  for (const call of [read, () => store.get('f/x'), () => store.list('f')]) {
    await expect(call()).rejects.toMatchObject({ code: 'unavailable', retryable: true });
  }
});

test('a read goes on from where it broke, but never into another object', async () => {
  const { proxy, store, real } = await setUp();
  await real.put('x', small);
  const breakOnce = async (meanwhile: () => unknown) => {
    proxy.fault = halfAnswer(() => (proxy.fault = pass));
    const pieces = [];
    for await (const piece of await store.read('x', 0, small.length)) {
      if (pieces.push(piece) > 1) continue;
      await meanwhile();
      await waitFor(() => proxy.fault === pass);
      proxy.seen.at(-1).response.destroy();
    }
    return Buffer.concat(pieces);
  };
  expect((await breakOnce(() => undefined)).equals(small)).toBe(true);
  expect(proxy.seen.at(-1).response.req.headers.range).toMatch(/^bytes=[1-9]/);
  await expect(breakOnce(() => real.put('x', flipped(small)))).rejects.toThrow('changed while');
});

test('another client continues an upload, and sends only the parts that it lacks', async () => {
  const { proxy, store, open, real } = await setUp();
  const interrupt = async (bytes: Buffer) => {
    proxy.fault = (exchange) => (partOf(exchange) === 3 ? FAULTS.reset : pass)(exchange);
    await expect(store.putFrom('x', sourceOf(bytes))).rejects.toMatchObject({
      code: 'unavailable',
    });
    proxy.fault = pass;
    proxy.seen.length = 0;
  };
  await interrupt(threeParts);
  expect(await real.size('x')).toBe(null);
  await open().putFrom('x', sourceOf(threeParts));
  expect(partsSent(proxy.seen)).toEqual([3]);

  await interrupt(Buffer.from(threeParts).fill(1, 0, 100));
  await open().putFrom('x', sourceOf(threeParts));
  expect(partsSent(proxy.seen)).toEqual([1, 3]);
  expect((await real.get('x')).equals(threeParts)).toBe(true);
  expect(await real.abortStaleUploads(0)).toBe(0);
});

test.each([
  ['the same bytes', threeParts],
  ['other bytes', Buffer.from(threeParts).fill(1, 0, 100)],
])('a writer whose upload another one finishes with %s still succeeds', async (_name, theirs) => {
  const { proxy, store, real } = await setUp();
  proxy.fault = async (exchange) => {
    if (exchange.method === 'POST' && exchange.url.searchParams.has('uploadId')) {
      proxy.fault = pass;
      await real.putFrom('x', sourceOf(theirs));
    }
    await pass(exchange);
  };
  await store.putFrom('x', sourceOf(threeParts));
  expect(partsSent(proxy.seen).length).toBe(theirs === threeParts ? 3 : 6);
  expect((await real.get('x')).equals(threeParts)).toBe(true);
});

test('four parts are under way at once, and no more are read meanwhile', async () => {
  const { proxy, store, real } = await setUp();
  proxy.fault = (exchange) => partOf(exchange) || pass(exchange);
  const read = vi.fn(async function* (_offset, length) {
    yield threeParts.subarray(0, length);
  });
  const giveUp = new AbortController();
  const put = store.putFrom('x', { sizeBytes: 1000 * MIB, sha256: '', read }, giveUp.signal);
  await waitFor(() => proxy.seen.filter(partOf).length === 4);
  expect(read).toHaveBeenCalledTimes(4);
  giveUp.abort();
  await expect(put).rejects.toThrow('abort');

  const neighbour = (await setUp()).real;
  expect([await neighbour.abortStaleUploads(0), await real.abortStaleUploads(3600_000)]).toEqual([
    0, 0,
  ]);
  await waitFor(async () => (await real.abortStaleUploads(0)) === 1);
  expect(await real.abortStaleUploads(0)).toBe(0);
});

test('a list goes past its first page', async () => {
  const { proxy, store, real } = await setUp();
  const keys = Array.from({ length: 1005 }, (_, index) => `f/${1000 + index}`);
  for (let at = 0; at < keys.length; at += 15) {
    await Promise.all(keys.slice(at, at + 15).map((key) => real.put(key, Buffer.alloc(0))));
  }
  expect(await store.list('f')).toEqual(keys);
  expect(proxy.seen).toHaveLength(2);
});

test('one connection serves request after request', async () => {
  const { proxy, store } = await setUp();
  await store.put('x', small);
  for (let round = 0; round < 5; round++) {
    await store.size('x');
    await store.get('missing');
    await buffer(await store.read('x', 0, small.length));
  }
  expect(proxy.connections).toBe(1);
});

test('what is not S3 never passes for an empty store', async () => {
  const { proxy, store } = await setUp();
  for (const status of [200, 404]) {
    proxy.fault = ({ response }) => response.writeHead(status).end('<html>hello</html>');
    await expect(checkObjectStore(store, { warn: vi.fn() })).rejects.toThrow('S3 endpoint');
    for (const call of [
      store.list('f'),
      store.size('x'),
      store.get('x'),
      store.put('x', small),
    ].map((made) => made.catch((error) => error))) {
      expect(await call).toMatchObject({ code: 'unavailable' });
    }
  }
});

test.each([
  [{ OFFSHOOT_STORE_URL: 's3://missing' }, /s3:\/\/missing at http.*no such bucket/],
  [{ AWS_ACCESS_KEY_ID: 'somebody-else' }, /AWS_ACCESS_KEY_ID is not known/],
  [{ AWS_SECRET_ACCESS_KEY: 'a-wrong-secret' }, /AWS_SECRET_ACCESS_KEY is wrong/],
])('a service cannot start with %o, and says why with no secret', async (change, message) => {
  const settings = { ...s3.env, ...change };
  const store = openObjectStore(settings);
  const error = await checkObjectStore(store, { warn: vi.fn() }).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(UnusableError);
  expect(error.message).toMatch(message);
  const failure = await store.size('x').then(expect.unreachable, (thrown) => thrown);
  const shown = inspect([error, failure, store], { depth: 20 });
  expect(shown).not.toContain(settings.AWS_ACCESS_KEY_ID);
  expect(shown).not.toContain(settings.AWS_SECRET_ACCESS_KEY);
});

test('a service starts while S3 is down, and finds its objects when it is back', async () => {
  const [store, log] = [openObjectStore(s3.env, { backOffMs: 1 }), { warn: vi.fn() }];
  await store.put('kept', small);
  await s3.kill();
  await checkObjectStore(store, log);
  expect(log.warn.mock.calls[0][1]).toContain(s3.env.OFFSHOOT_S3_ENDPOINT);
  await expect(store.size('kept')).rejects.toMatchObject({ code: 'unavailable', retryable: true });
  await s3.restart();
  expect((await store.get('kept')).equals(small)).toBe(true);
});
