// A guest's web server through the gateway's proxy, with TLS.
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { request } from 'node:https';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { WebSocket } from 'ws';
import { initCluster } from '@offshoot/cluster-config';
import { freePort, startStack, waitFor } from '@offshoot/testing';

const SERVER = String.raw`
import base64, hashlib, http.server, json, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def body(self):
        if 'Transfer-Encoding' not in self.headers: return self.rfile.read(int(self.headers.get('Content-Length', 0)))
        parts = []
        while size := int(self.rfile.readline(), 16): parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b''.join(parts)
    def do_GET(self):
        send = self.wfile.write
        if self.path.startswith('/raw/'):
            self.close_connection = True
            return send(bytes.fromhex(self.path[5:]))
        if self.path == '/events':
            send(b'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n')
            while not os.path.exists('/tmp/go'): time.sleep(0.05)
            send(b'data: second\n\n')
            return self.rfile.read(1)
        if self.path == '/socket':
            key = (self.headers['Sec-WebSocket-Key'] + '258EAFA5-E914-47DA-95CA-C5AB0DC85B11').encode()
            send(b'HTTP/1.1 101 x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n\x81\x02hi' % base64.b64encode(hashlib.sha1(key).digest()))
            while head := self.rfile.read(6):
                data = bytes(b ^ head[2 + n % 4] for n, b in enumerate(self.rfile.read(head[1] & 127)))
                send(bytes([head[0], len(data)]) + data.upper())
            return
        seen = json.dumps({'path': self.path, 'headers': dict(self.headers), 'sha256': hashlib.sha256(self.body()).hexdigest()}).encode()
        send(b'HTTP/1.1 200 OK\r\nSet-Cookie: a=1; Domain=guests.test\r\nSet-Cookie: b=2\r\nContent-Length: %d\r\n\r\n%s' % (len(seen), seen))
    do_POST = do_GET
    def log_message(*_): pass
http.server.ThreadingHTTPServer(('127.0.0.1', 8000), Handler).serve_forever()`;

let stack, ca, id, door, withToken;

/** Every name is this machine. */
const lookup = (_name, _options, found) => found(null, [{ address: '127.0.0.1', family: 4 }]);

async function open(url, headers = {}, body?) {
  const sent = request(url, { ca, lookup, headers, agent: false, method: body ? 'POST' : 'GET' });
  if (body instanceof Readable) body.pipe(sent);
  else sent.end(body);
  return (await once(sent, 'response'))[0];
}

async function get(...what: Parameters<typeof open>) {
  const response = await open(...what);
  const text = `${await buffer(response)}`;
  return { status: response.statusCode, headers: response.headers, ...(text && JSON.parse(text)) };
}

const socketTo = (url, headers) =>
  new WebSocket(`${url.replace('http', 'ws')}/socket`, { ca, lookup, headers });
const refusal = (status, message) => ({
  status,
  error: { message: expect.stringMatching(message) },
});

beforeAll(async () => {
  const port = await freePort();
  const env = { OFFSHOOT_PROXY_PORT: `${port}`, OFFSHOOT_PROXY_URL: `https://guests.test:${port}` };
  stack = await startStack({
    booted: true,
    env,
    async prepare(home) {
      const { dir } = await initCluster(join(home, 'cluster'), { proxy: 'guests.test' });
      ca = readFileSync(join(dir, 'ca.crt'));
      env.OFFSHOOT_PROXY_TLS_CERT = join(dir, 'gateway/tls.crt');
      env.OFFSHOOT_PROXY_TLS_KEY = join(dir, 'gateway/tls.key');
    },
  });
  id = await stack.create();
  await stack.client.call('command.start', { id, argv: ['python3', '-c', SERVER] });
  door = await stack.client.call('port.url', { id, port: 8000 });
  withToken = { 'Offshoot-Token': door.token };
  await waitFor(async () => (await get(door.url, withToken)).status === 200);
});
afterAll(() => stack?.stop());

test('a port is reached by its host or by headers, and the guest never sees the token', async () => {
  const named = { 'Offshoot-Sandbox-Id': id, 'Offshoot-Sandbox-Port': '8000' };
  for (const answer of [
    await get(`${door.url}/a%20b?x=1`, withToken),
    await get(`${door.url}/a%20b?offshoot_token=${door.token}&x=1`),
    await get(`${door.proxyUrl}/a%20b?x=1`, { ...withToken, ...named }),
  ]) {
    expect(answer).toMatchObject({ status: 200, path: '/a%20b?x=1' });
    expect(answer.headers).toMatchObject({ 'X-Forwarded-Proto': 'https' });
    expect(JSON.stringify(answer)).not.toMatch(/offshoot.(token|sandbox)/i);
  }
  expect((await open(door.url, withToken)).resume().headers['set-cookie']).toEqual(['a=1', 'b=2']);
  expect(await get(door.proxyUrl, withToken)).toMatchObject(refusal(400, /PORT-ID\.guests\.test/));
});

test('the proxy serves no API, and the API serves no guest', async () => {
  const key = { Authorization: `Bearer ${stack.variables.OFFSHOOT_API_KEY}` };
  expect((await get(`${door.proxyUrl}/v1/sandbox/list`, key, '{}')).status).toBe(400);
  expect((await get(door.url, key)).status).toBe(401);
  const headers = { ...withToken, 'Offshoot-Sandbox-Id': id, 'Offshoot-Sandbox-Port': '8000' };
  expect((await fetch(stack.variables.OFFSHOOT_URL, { headers })).status).toBe(404);
});

test('a token opens one port until it expires, and without one no sandbox is known to exist', async () => {
  const nowhere = door.url.replace(id, 'f'.repeat(20));
  const [real, unreal] = [await get(door.url), await get(nowhere)];
  expect(real).toMatchObject(refusal(401, /no token/));
  expect(unreal.error).toEqual(real.error);
  for (const url of [door.url.replace('8000-', '8001-'), nowhere]) {
    expect(await get(url, withToken)).toMatchObject(refusal(401, /not for this port/));
  }
  const brief = await stack.client.call('port.url', { id, port: 8000, expiresInMs: 1 });
  await waitFor(async () => expect(await get(brief.link)).toMatchObject(refusal(401, /expired/)));
  const closed = await stack.client.call('port.url', { id, port: 8001 });
  expect(await get(closed.link)).toMatchObject({
    status: 502,
    error: { code: 'connection_refused' },
  });
  const { entries } = await stack.client.call('audit.list', { kind: 'denial' });
  expect(entries[0]).toMatchObject({ operation: 'port.visit', target: id });
});

test("a link becomes a cookie, which another guest's page cannot use", async () => {
  const link = (await stack.cli('port', 'url', id, '8000')).trim();
  const { status, headers } = await get(link.replace('/?', '//evil.test/?q&'), {
    Accept: 'text/html',
  });
  expect([status, headers.location]).toEqual([302, `${door.url}//evil.test/?q`]);
  expect(headers['set-cookie'][0]).toMatch(
    /; Path=\/; HttpOnly; SameSite=Lax; Max-Age=\d+; Secure$/,
  );
  const Cookie = `offshoot_token=planted; ${headers['set-cookie'][0].split(';')[0]}; own=1`;
  expect(await get(door.url, { Cookie })).toMatchObject({
    status: 200,
    headers: { Cookie: 'own=1' },
  });
  const Origin = door.url.replace(id, 'other');
  expect((await get(door.url, { Cookie, Origin }, 'body')).status).toBe(401);
  await expect(once(socketTo(door.url, { Cookie, Origin }), 'open')).rejects.toThrow('401');
});

test('bodies pass whole, with a length or in chunks', async () => {
  const bytes = randomBytes(3 << 20);
  const sha256 = createHash('sha256').update(bytes).digest('hex');
  for (const body of [bytes, Readable.from([bytes.subarray(0, 7), bytes.subarray(7)])]) {
    expect(await get(door.url, withToken, body)).toMatchObject({ status: 200, sha256 });
  }
});

test('events and WebSocket messages pass as they come, until the key is revoked', async () => {
  const key = await stack.client.call('key.create', { sandboxId: id });
  const agent = await stack.connect('http', 0, key.secret);
  const headers = { 'Offshoot-Token': (await agent.call('port.url', { id, port: 8000 })).token };
  await agent.close();
  const events = (await open(`${door.url}/events`, headers))[Symbol.asyncIterator]();
  expect(`${(await events.next()).value}`).toBe('data: first\n\n');
  await stack.sh(id, 'touch /tmp/go');
  expect(`${(await events.next()).value}`).toBe('data: second\n\n');

  const socket = socketTo(door.url, headers);
  expect(`${(await once(socket, 'message'))[0]}`).toBe('hi');
  socket.send('echo');
  expect(`${(await once(socket, 'message'))[0]}`).toBe('ECHO');

  const ends = Promise.all([once(socket, 'close'), expect(events.next()).rejects.toThrow()]);
  await stack.client.call('key.revoke', { id: key.id });
  await ends;
  expect(await get(door.url, headers)).toMatchObject(refusal(401, /revoked/));
});

test("a guest's broken answer is an error, and the gateway goes on", async () => {
  const raw = (text) => `${door.url}/raw/${Buffer.from(text, 'latin1').toString('hex')}`;
  const { pid } = await stack.ready('gateway');
  for (const text of [
    ...['', 'SSH-2.0\r\n', 'HTTP/1.1 099 x\r\n\r\n', 'HTTP/1.1 200 OK\r\nA: \0\r\n\r\n'],
    'HTTP/1.1 101 x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n',
    'HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n',
  ]) {
    expect(await get(raw(text), withToken), text).toMatchObject(refusal(502, /no HTTP answer/));
  }
  await expect(
    get(raw('HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}'), withToken),
  ).rejects.toThrow();
  const declined = new WebSocket(raw('HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n'), {
    ca,
    lookup,
    headers: withToken,
  });
  await expect(once(declined, 'open')).rejects.toThrow('403');
  expect((await stack.ready('gateway')).pid).toBe(pid);
});

test('a public port needs no token, survives a pause, and is not inherited by a fork', async () => {
  expect((await stack.cli('port', 'public', id, '8000')).trim()).toBe(door.url);
  expect((await get(door.url)).status).toBe(200);
  await stack.client.call('sandbox.pause', { id });
  expect(await get(door.url)).toMatchObject(refusal(409, /not running/));
  expect(await stack.client.call('sandbox.resume', { id })).toMatchObject({ publicPorts: [8000] });
  const [child] = (await stack.client.call('sandbox.fork', { id })).sandboxes;
  const ofChild = await stack.client.call('port.url', { id: child.id, port: 8000 });
  expect([(await get(ofChild.url)).status, (await get(ofChild.link)).status]).toEqual([401, 200]);
  await stack.client.call('sandbox.delete', { id: child.id });
  expect((await get(ofChild.link)).status).toBe(404);

  const socket = socketTo(door.url, {});
  await once(socket, 'message');
  await Promise.all([once(socket, 'close'), stack.cli('port', 'private', id, '8000')]);
  expect((await get(door.url)).status).toBe(401);
});
