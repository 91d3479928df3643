import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer, request } from 'node:http';
import { pathToFileURL } from 'node:url';
import express from 'express';
import { pino } from 'pino';
import { expect, onTestFinished, test, vi } from 'vitest';
import { BlobCache, BlobClient, CHUNK_BYTES as CHUNK } from '@offshoot/blob-cache';
import { OffshootError } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { sendFailure } from '@offshoot/service';
import { scratchDir, waitFor } from '@offshoot/testing';
import { Blobs } from './blobs';

const TOKEN = 'the-cluster-token';
const log = pino({ level: 'silent' });
const maxBytes = 64 * 2 ** 20;
const content = randomBytes(20.5 * CHUNK);
const blob = {
  digest: `sha256:${createHash('sha256').update(content).digest('hex')}`,
  sizeBytes: content.length,
};
const chunk = (n) => content.subarray(n * CHUNK, (n + 1) * CHUNK);
const same = (a, b) => expect(a.equals(b)).toBe(true);

async function collect(pieces) {
  const all = [];
  for await (const piece of pieces) all.push(piece);
  return Buffer.concat(all);
}

async function listen(handler) {
  const server = createServer(handler).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  return { server, url: `http://127.0.0.1:${server.address().port}` };
}

/** Both tiers over real HTTP, on a real directory store. */
async function setUp({
  external = async () => null,
  spare = async () => null,
  stored = true,
} = {}) {
  const dir = scratchDir(onTestFinished);
  const file = `${dir}/file`;
  fs.writeFileSync(file, content);
  const store = openObjectStore(pathToFileURL(`${dir}/store`).href);
  const [reads, puts] = [vi.spyOn(store, 'read'), vi.spyOn(store, 'putFile')];
  const [retain, suspects] = [vi.fn(async () => undefined), new Set<string>()];
  const replica = async (id) => {
    const blobs = await Blobs.open({
      store,
      dir: `${dir}/${id}`,
      maxBytes,
      external,
      spare,
      retain,
      suspects,
      log,
    });
    onTestFinished(() => blobs.close());
    const app = express();
    blobs.serve(app, TOKEN);
    // eslint-disable-next-line @typescript-eslint/no-unused-vars
    app.use((error, _request, response, _next) => sendFailure(response, OffshootError.from(error)));
    return { id, blobs, ...(await listen(app)) };
  };
  const { blobs, server, url } = await replica('cluster');
  if (stored) await blobs.put(file);

  const node = async (options = {}) => {
    const locate = async () => url;
    const client = new BlobClient({ locate, clusterToken: TOKEN, timeoutScale: 1, ...options });
    const own = fs.mkdtempSync(`${dir}/node-`);
    const cache = await BlobCache.open({ dir: own, maxBytes, origin: client.origin, log });
    onTestFinished(() => cache.close().then(() => client.close()));
    return { client, cache };
  };
  const files = () =>
    [`${dir}/store`, `${dir}/cluster`]
      .filter(fs.existsSync)
      .flatMap((path) => fs.readdirSync(path, { recursive: true, withFileTypes: true }))
      .filter((entry) => entry.isFile());
  const object = `${dir}/store/blobs/${blob.digest.replace(':', '/')}`;
  return {
    file,
    blobs,
    reads,
    puts,
    server,
    url,
    node,
    files,
    object,
    store,
    retain,
    suspects,
    replica,
  };
}

test('an upload is in the store when it is acknowledged, and is not sent twice', async () => {
  const { node, file, object, server, blobs } = await setUp({ stored: false });
  const methods = [];
  server.on('request', ({ method }) => methods.push(method));
  const { client } = await node();
  expect(await blobs.has([blob])).toBe(false);
  expect(await client.upload(file)).toEqual(blob);
  same(fs.readFileSync(object), content);
  await client.upload(file);
  expect([methods, await blobs.has([blob])]).toEqual([['HEAD', 'PUT', 'HEAD'], true]);

  fs.truncateSync(object, 5);
  await client.upload(file);
  same(fs.readFileSync(object), content);
  fs.truncateSync(file, 0);
  expect((await client.upload(file)).sizeBytes).toBe(0);
  await expect(client.upload(`${file}-not`)).rejects.toThrow('ENOENT');
});

test('an upload that is wrong, cut short or cannot be stored leaves nothing', async () => {
  const { url, files, puts, node, file } = await setUp({ stored: false });
  const target = `${url}/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`;
  const headers = { authorization: `Bearer ${TOKEN}` };
  for (const [body, words] of [
    [Buffer.alloc(blob.sizeBytes), `not ${blob.digest}`],
    [chunk(0), 'Content-Length'],
  ]) {
    const response = await fetch(target, { method: 'PUT', headers, body });
    expect([response.status, await response.text()]).toEqual([400, expect.stringContaining(words)]);
  }
  expect(files()).toEqual([]);

  const cut = request(target, {
    method: 'PUT',
    headers: { ...headers, 'content-length': blob.sizeBytes },
  });
  cut.on('error', () => undefined).write(chunk(0));
  await waitFor(() => files().length === 1);
  cut.destroy();
  await waitFor(() => files().length === 0);

  const { client } = await node();
  puts.mockRejectedValueOnce(Object.assign(new Error('full'), { code: 'ENOSPC' }));
  await expect(client.upload(file)).rejects.toMatchObject({ code: 'no_space' });
  expect(files()).toEqual([]);
  puts.mockRejectedValueOnce(new Error('the store is down for a moment'));
  expect(await client.upload(file)).toEqual(blob);
  expect(files()).toHaveLength(1);
});

test('the store is neither asked about a blob nor given one until it is retained', async () => {
  const { node, file, retain, store, puts, url } = await setUp({ stored: false });
  const sizes = vi.spyOn(store, 'size');
  retain.mockRejectedValue(new OffshootError('unavailable', 'snapshot-store is not running'));
  const { client } = await node({ outageMs: 0 });
  await expect(client.has(blob)).rejects.toMatchObject({ code: 'unavailable' });
  const put = { method: 'PUT', headers: { authorization: `Bearer ${TOKEN}` }, body: content };
  expect((await fetch(`${url}/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`, put)).status).toBe(
    503,
  );
  expect([sizes.mock.calls, puts.mock.calls]).toEqual([[], []]);
  retain.mockResolvedValue(undefined);
  expect(await (await node()).client.upload(file)).toEqual(blob);
});

test('a blob that a reader found damaged counts as absent, so that an upload mends it', async () => {
  const { node, file, object, suspects } = await setUp();
  const { client, cache } = await node();
  fs.writeFileSync(object, Buffer.alloc(blob.sizeBytes));
  await cache.supply(blob, 3, true);
  expect(await client.has(blob)).toBe(false);
  await client.upload(file);
  same(await cache.supply(blob, 3, true), chunk(3));
  expect([await client.has(blob), suspects.size]).toEqual([true, 0]);
});

test('a spare copy stands in for a blob that is damaged, cut short or missing', async () => {
  const spare = async () =>
    async function* (_blob, offset, length) {
      yield content.subarray(offset, offset + length);
    };
  const { node, object, suspects } = await setUp({ spare });
  const { cache } = await node();
  fs.writeFileSync(object, Buffer.concat([Buffer.alloc(CHUNK), chunk(1).subarray(0, 100)]));
  same(await cache.supply(blob, 1, false), chunk(1));
  same(await cache.supply(blob, 0, true), chunk(0));
  fs.rmSync(object);
  same(await cache.supply(blob, 9, false), chunk(9));
  expect([...suspects]).toEqual([blob.digest]);
});

test('nodes spread blobs over the replicas alike, so that the store is read once for each', async () => {
  const { node, replica, reads, blobs, file } = await setUp();
  const replicas = [await replica('a'), await replica('b')];
  const many = [];
  for (let n = 0; n < 12; n++) {
    fs.writeFileSync(file, `blob ${n}`);
    many.push(await blobs.put(file));
  }
  for (const order of [replicas, replicas.toReversed()]) {
    const { cache } = await node({ locate: async () => order });
    for (const [n, each] of many.entries())
      expect(`${await cache.supply(each, 0, false)}`).toBe(`blob ${n}`);
  }
  expect(reads).toHaveBeenCalledTimes(many.length);
  for (const each of replicas) expect(each.blobs.cache.stats().fetches).toBeGreaterThan(0);
});

test.each(['dead', 'hung'])('a %s replica is skipped, even while NATS is away', async (fault) => {
  const { node, replica } = await setUp();
  const replicas = [await replica('a'), await replica('b')];
  const locate = vi
    .fn()
    .mockRejectedValue(new OffshootError('unavailable', 'NATS is away'))
    .mockResolvedValueOnce(replicas);
  // Less than the silence after which any server is given up.
  const { cache } = await node({ locate, outageMs: 19_000 });
  await cache.supply(blob, 0, false);
  const { server } = replicas.find(({ blobs }) => blobs.cache.stats().fetches > 0)!;
  const asked = vi.fn();
  if (fault === 'dead') server.close().closeAllConnections();
  else
    server.removeAllListeners('request').on('request', ({ url }) => url !== '/healthz' && asked());
  for (const n of [5, 9, 13]) same(await cache.supply(blob, n, false), chunk(n));
  expect(asked).toHaveBeenCalledTimes(fault === 'hung' ? 1 : 0);
});

test('a herd of nodes reads a pack from the store in one request', async () => {
  const { node, reads, blobs } = await setUp();
  const layer = { digest: `sha256:${'a'.repeat(64)}`, sizeBytes: CHUNK + blob.sizeBytes };
  const pack = { blob, ranges: [{ ...layer, offset: CHUNK, length: blob.sizeBytes }] };
  const nodes = await Promise.all([node(), node(), node()]);
  await Promise.all(nodes.map(({ cache }) => cache.prefetch(pack)));
  for (const { cache } of nodes) {
    same(await collect(cache.read(layer, CHUNK, blob.sizeBytes)), content);
    expect(cache.stats().fetches).toBe(1);
  }
  expect([reads.mock.calls.length, blobs.cache.stats().fetchedBytes]).toEqual([1, blob.sizeBytes]);
});

test('a damaged chunk is fetched past both tiers, and mended in both', async () => {
  const { node, object } = await setUp();
  const [first, second] = [await node(), await node()];
  fs.writeFileSync(object, Buffer.alloc(blob.sizeBytes));
  await first.cache.supply(blob, 3, false);
  fs.writeFileSync(object, content);
  same(await first.cache.supply(blob, 3, false), Buffer.alloc(CHUNK));
  same(await first.cache.supply(blob, 3, true), chunk(3));
  fs.rmSync(object);
  for (const { cache } of [first, second]) same(await cache.supply(blob, 3, false), chunk(3));
});

test('what waiting cannot cure fails at once: a missing or cut blob, a wrong token', async () => {
  const { node, object } = await setUp();
  const { cache } = await node();
  const stranger = await node({ clusterToken: 'another' });
  await expect(stranger.cache.supply(blob, 0, false)).rejects.toThrow('token is wrong');
  fs.truncateSync(object, 2.5 * CHUNK);
  await expect(collect(cache.read(blob, 0, 4 * CHUNK))).rejects.toMatchObject({ code: 'corrupt' });
  fs.rmSync(object);
  await expect(cache.supply(blob, 9, false)).rejects.toMatchObject({ code: 'not_found' });
});

test('a blob that the store lacks comes from its registry, which is looked up once', async () => {
  const external = vi.fn(
    async () =>
      async function* (_blob, offset, length) {
        yield content.subarray(offset, offset + length);
      },
  );
  const { node, reads } = await setUp({ external, stored: false });
  const { cache } = await node();
  for (const n of [20, 7]) same(await cache.supply(blob, n, false), chunk(n));
  expect([external.mock.calls, reads.mock.calls.length]).toEqual([[[blob]], 1]);
});

test('a read rides out a broken transfer, an outage and a move, on one kept connection', async () => {
  const { node, url, reads, server } = await setUp();
  const breaking = await listen((_request, response) => {
    const range = `bytes 0-${4 * CHUNK - 1}/${blob.sizeBytes}`;
    response.writeHead(206, { 'content-range': range, 'content-length': 4 * CHUNK });
    response.write(content.subarray(0, 1000), () => response.socket.end());
  });
  const proxy = await listen((_request, response) => response.writeHead(502).end('<html>'));
  const stranger = await listen((_request, response) =>
    sendFailure(response, new OffshootError('not_found', 'there is no route')),
  );
  const locate = vi
    .fn(async () => url)
    .mockResolvedValueOnce(breaking.url)
    .mockRejectedValueOnce(new OffshootError('unavailable', 'nobody answers'))
    .mockResolvedValueOnce(proxy.url)
    .mockResolvedValueOnce(stranger.url);
  reads.mockRejectedValueOnce(new Error('the store is down for a moment'));
  const [ranges, connected] = [[], vi.fn()];
  server.on('connection', connected).on('request', ({ headers }) => ranges.push(headers.range));

  const { cache } = await node({ locate });
  same(await collect(cache.read(blob, 0, 4 * CHUNK)), content.subarray(0, 4 * CHUNK));
  same(await cache.supply(blob, 9, false), chunk(9));
  expect([ranges[1], connected.mock.calls.length]).toEqual([`bytes=1000-${4 * CHUNK - 1}`, 1]);
});

test('a silent server is given up in the end, and a wrong range is never believed', async () => {
  const { node } = await setUp();
  const silent = await listen(() => undefined);
  const impatient = await node({ locate: async () => silent.url, timeoutScale: 0.001 });
  await expect(impatient.cache.supply(blob, 0, false)).rejects.toMatchObject({
    code: 'unavailable',
  });
  const whole = await listen((_request, response) => response.end(content));
  const { cache } = await node({ locate: async () => whole.url });
  await expect(cache.supply(blob, 1, false)).rejects.toThrow('wrong range');
});

test('the routes refuse what is malformed, and all without the token', async () => {
  const { url } = await setUp();
  const path = `/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`;
  const get = (target, headers = {}) =>
    fetch(url + target, { headers: { authorization: `Bearer ${TOKEN}`, ...headers } });
  same(Buffer.from(await (await get(path)).arrayBuffer()), content);
  const tail = await get(path, { range: `bytes=${20 * CHUNK}-` });
  same(Buffer.from(await tail.arrayBuffer()), chunk(20));
  expect(await (await get('/v1/cache')).json()).toMatchObject({ maxBytes, fetches: 1 });

  for (const target of ['/v1/blobs/sha256:..%2f?size=1', `/v1/blobs/${blob.digest}`, `${path}x`]) {
    expect((await get(target)).status).toBe(400);
  }
  for (const range of ['bytes=5-4', 'bytes=-5', 'bytes=0-1,3-4', `bytes=0-${blob.sizeBytes}`]) {
    expect((await get(path, { range })).status).toBe(400);
  }
  for (const [method, target] of [
    ['GET', '/v1/cache'],
    ['GET', path],
    ['HEAD', path],
    ['PUT', path],
  ]) {
    expect((await fetch(url + target, { method })).status).toBe(401);
  }
});
