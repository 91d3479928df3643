import { once } from 'node:events';
import { createServer } from 'node:http';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { afterEach, describe, expect, it, vi } from 'vitest';
import { connect, OffshootError } from './index';

const closers = [];
afterEach(async () => {
  vi.unstubAllEnvs();
  for (const close of closers.splice(0)) await close();
});

const json = (response, status, body) =>
  response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
const ok = (response, result = {}) => json(response, 200, { ok: true, result });
const refuse = (response, code, retryable = false) =>
  json(response, 400, { ok: false, error: { code, message: `it is ${code}`, retryable } });

/** A fake gateway on loopback, and a client of it. */
async function fakeGateway(handle, options = {}) {
  const requests = [];
  const server = createServer((request, response) => {
    requests.push(request);
    handle(request, response, requests.length);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const url = `http://127.0.0.1:${server.address().port}`;
  const client = await connect({ url, apiKey: 'key', ...options });
  closers.push(client.close, () => server.close().closeAllConnections());
  return { client, requests, server, url };
}

const shell = { id: 'a', name: 'main' };
const entry = {
  name: 'f',
  path: '/f',
  type: 'file',
  sizeBytes: 0,
  mode: 0,
  uid: 0,
  gid: 0,
  owner: '',
  group: '',
  modifiedMs: 0,
  symlinkTarget: null,
};

describe('call', () => {
  it('posts to the route with the key, and gives only changing calls an idempotency key', async () => {
    const bodies = [];
    const { client, requests } = await fakeGateway(async (request, response) => {
      bodies.push(await text(request));
      ok(response, { shells: [] });
    });
    expect(await client.call('shell.list', { id: 'a' }, { traceparent: 'tp' })).toEqual({
      shells: [],
    });
    await client.call('shell.close', shell);
    await client.call('shell.close', shell);
    await client.call('shell.close', shell, { idempotencyKey: 'mine' });
    await client.call('shell.close', shell, { idempotencyKey: null });
    expect([requests[0].url, bodies[0]]).toEqual(['/v1/shell/list', '{"id":"a"}']);
    expect(requests[0].headers).toMatchObject({ authorization: 'Bearer key', traceparent: 'tp' });
    const keys = requests.map(({ headers }) => headers['idempotency-key']);
    expect(keys).toEqual([undefined, expect.any(String), expect.any(String), 'mine', undefined]);
    expect(keys[1]).not.toBe(keys[2]);
  });

  it('retries a broken connection and a retryable error under one key', async () => {
    const { client, requests } = await fakeGateway((request, response, count) => {
      if (count === 1) request.socket.destroy();
      else if (count === 2) refuse(response, 'unavailable', true);
      else if (count === 3) response.writeHead(502).end('Bad Gateway');
      else ok(response);
    });
    await client.call('shell.close', shell);
    expect(requests).toHaveLength(4);
    expect(new Set(requests.map(({ headers }) => headers['idempotency-key'])).size).toBe(1);
  });

  it.each([
    ['a final error', 'not_found', false, {}],
    ['retries that are off', 'unavailable', true, { retryForMs: 0 }],
  ])('tries once with %s', async (_, code, retryable, options) => {
    const { client, requests } = await fakeGateway((_, r) => refuse(r, code, retryable), options);
    const error = await client.call('shell.close', shell).catch((error) => error);
    expect(error).toBeInstanceOf(OffshootError);
    expect(error).toMatchObject({ code, retryable, message: `it is ${code}` });
    expect(requests).toHaveLength(1);
  });

  it('waits for room no longer than `queueMs` says', async () => {
    const { client, requests } = await fakeGateway((_, r) => refuse(r, 'no_capacity', true));
    const creating = client.call('sandbox.create', { template: 'base', queueMs: 0 });
    await expect(creating).rejects.toMatchObject({ code: 'no_capacity', retryable: true });
    expect(requests).toHaveLength(1);
  });

  it('gives up on a server that is slow to fail', async () => {
    const slowly = (_, response) => setTimeout(() => refuse(response, 'no_capacity', true), 60);
    const { client, requests } = await fakeGateway(slowly, { retryForMs: 30 });
    await expect(client.call('shell.close', shell)).rejects.toMatchObject({ code: 'no_capacity' });
    expect(requests).toHaveLength(2);
  });

  it('ends a wait when it is aborted or the client closes', async () => {
    const { client, server } = await fakeGateway(() => {});
    const stop = new AbortController();
    const aborted = client.call('shell.close', shell, { signal: stop.signal });
    await once(server, 'request');
    stop.abort(new Error('enough'));
    await expect(aborted).rejects.toThrow('enough');
    const waiting = expect(client.call('shell.close', shell)).rejects.toThrow('client is closed');
    await client.close();
    await waiting;
    await expect(client.call('shell.close', shell)).rejects.toThrow('client is closed');
  });

  it('refuses what it cannot send, and names a server that is not Offshoot', async () => {
    const { client, requests } = await fakeGateway((_, response) => response.end('<html>'));
    const big = { id: 'a', script: 'x'.repeat(2 ** 20) };
    await expect(client.call('sandbox.exec', big)).rejects.toMatchObject({ code: 'too_large' });
    await expect(client.call('no.such', {})).rejects.toThrow('no operation "no.such"');
    const split = { idempotencyKey: 'a\r\nb: c' };
    await expect(client.call('shell.close', shell, split)).rejects.toThrow('printable ASCII');
    expect(requests).toHaveLength(0);
    await expect(client.call('node.list', {})).rejects.toThrow('not as Offshoot does');
  });
});

describe('connect', () => {
  it('reads the environment, even with a carriage return, and keeps a path prefix', async () => {
    const { url, requests } = await fakeGateway((_, response) => ok(response));
    vi.stubEnv('OFFSHOOT_URL', `${url}/prefix/\r`);
    vi.stubEnv('OFFSHOOT_API_KEY', 'other\r');
    const client = await connect();
    closers.push(client.close);
    await client.call('shell.close', shell);
    expect(requests[0].url).toBe('/prefix/v1/shell/close');
    expect(requests[0].headers.authorization).toBe('Bearer other');
  });

  it('names the setting that is missing or wrong', async () => {
    for (const name of ['URL', 'API_KEY', 'NATS_URL']) vi.stubEnv(`OFFSHOOT_${name}`, '');
    await expect(connect()).rejects.toThrow('OFFSHOOT_API_KEY');
    await expect(connect({ apiKey: 'k' })).rejects.toThrow('OFFSHOOT_URL');
    await expect(connect({ apiKey: 'k', transport: 'nats' })).rejects.toThrow('OFFSHOOT_NATS_URL');
    await expect(connect({ apiKey: 'k', url: 'localhost:1' })).rejects.toThrow('not an http:');
  });
});

describe('byte streams', () => {
  const file = { id: 'a', path: '/a b&c+#' };

  it('fails a download that is cut short', async () => {
    const { client, requests } = await fakeGateway((_, response) => response.write('part'));
    const content = await client.download(file);
    expect(new URL(requests[0].url, 'http://h').searchParams.get('path')).toBe(file.path);
    requests[0].socket.destroy();
    await expect(buffer(content)).rejects.toMatchObject({ code: 'unavailable' });
  });

  it('uploads a stream with its mode', async () => {
    let received;
    const { client, requests } = await fakeGateway(async (request, response) => {
      received = await text(request);
      ok(response, entry);
    });
    const source = Readable.from([Buffer.from('ab'), Buffer.from('cd')]);
    expect(await client.upload({ ...file, mode: 0o44 }, source)).toEqual(entry);
    expect(received).toBe('abcd');
    expect(requests[0].url).toContain('mode=044');
  });

  it('breaks an upload off when its source fails', async () => {
    const { client, server } = await fakeGateway(() => {});
    const source = new Readable({ read() {} });
    source.push('part');
    const failed = expect(client.upload(file, source)).rejects.toThrow('bad disk');
    const [request] = await once(server, 'request');
    const body = expect(text(request)).rejects.toThrow('aborted');
    source.destroy(new Error('bad disk'));
    await Promise.all([failed, body]);
  });

  it('sends a stream only once', async () => {
    const { client, requests } = await fakeGateway((_, r) => refuse(r, 'unavailable', true));
    await expect(client.upload(file, Readable.from(['x']))).rejects.toThrow('it is unavailable');
    expect(requests).toHaveLength(1);
  });

  it("keeps a tunnel's early bytes, and lets each direction end by itself", async () => {
    const { client, server } = await fakeGateway(() => {});
    let heard;
    server.on('upgrade', (_, socket) => {
      socket.end('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\nhello');
      heard = text(socket);
    });
    const tunnel = await client.tunnel({ id: 'a', port: 80 });
    const chunks = [];
    await once(
      tunnel.on('data', (chunk) => chunks.push(chunk)),
      'end',
    );
    tunnel.end('late');
    expect([chunks.join(''), await heard]).toEqual(['hello', 'late']);
  });
});
