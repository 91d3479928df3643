import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { connect, type AddressInfo } from 'node:net';
import { pipeline } from 'node:stream';
import { collect } from '@offshoot/oci';
import { digestOf, makeCertificate, makeImage, makeLayer } from '@offshoot/test-images';
import { expect, onTestFinished, test } from 'vitest';
import { FakeRegistry, type Behaviour } from '../fake-registry';
import { Registries, type RegistriesOptions } from './registries';

const layer = makeLayer(randomBytes(3_000_000), 'plain');
const blob = { digest: layer.digest, size: layer.data.length };
const image = makeImage({ layers: [layer] });
const caller = { signal: new AbortController().signal };
const certificate = makeCertificate();

const start = (tls?: object) => FakeRegistry.start(onTestFinished, [image], tls);

function clientOf(registry: string, options: Partial<RegistriesOptions> = {}) {
  const registries = new Registries({
    insecureRegistries: [],
    env: {},
    firstDelayMs: 1,
    ...options,
  });
  const open = (repository: string) =>
    registries.repository({ registry, repository }, { username: 'me', password: 'x' });
  const repository = open('app');
  return {
    open,
    manifest: (version = '1') => repository.manifest(version, caller),
    download: async () => digestOf(await collect(repository.download(blob, caller), 1e7, '')),
    read: (offset: number, length: number) =>
      collect(repository.read(blob, offset, length, caller), 1e7, ''),
  };
}

/** Each of these once, and then as a good registry. */
function inOrder(...steps: Behaviour[]): Behaviour {
  return (request, response, serve) => (steps.shift() ?? serve)(request, response, serve);
}
const status =
  (code: number, headers = {}): Behaviour =>
  (_, response) =>
    response.writeHead(code, headers).end();

/** Sends some of what was asked for, and then hangs up or falls silent. */
const partly =
  (bytes: number, then: 'cut' | 'stall'): Behaviour =>
  ({ headers }, response) => {
    const from = Number(/\d+/.exec(headers.range ?? '0')![0]);
    response.writeHead(206, { 'content-range': `bytes ${from}-${blob.size - 1}/${blob.size}` });
    response.write(
      layer.data.subarray(from, from + bytes),
      () => then === 'cut' && response.socket!.end(),
    );
  };

test('rides out passing failures, and gives up on lasting ones', async () => {
  const fake = await start();
  const { manifest } = clientOf(fake.host);
  fake.behaviour = inOrder(
    status(502),
    (_, response) => response.destroy(),
    status(503, { 'retry-after': '0' }),
  );
  expect(await manifest()).toEqual(image.manifest.data);
  fake.behaviour = status(500);
  await expect(manifest()).rejects.toMatchObject({ code: 'unavailable', retryable: true });
  expect(fake.requests).toHaveLength(4 + 6);
  fake.behaviour = status(404);
  await expect(manifest()).rejects.toMatchObject({
    code: 'not_found',
    message: `the image ${fake.host}/app:1 does not exist`,
  });
  expect(fake.requests).toHaveLength(4 + 6 + 1);
});

test('a manifest is checked against its digest, and bounded', async () => {
  const fake = await start();
  const { manifest } = clientOf(fake.host);
  const other = digestOf(Buffer.from('other'));
  fake.behaviour = (_, response) =>
    response.writeHead(200, { 'docker-content-digest': other }).end(image.manifest.data);
  for (const version of ['1', other])
    await expect(manifest(version)).rejects.toThrow(`should have ${other}`);
  fake.behaviour = (_, response) => response.end(Buffer.alloc(5_000_000));
  await expect(manifest()).rejects.toMatchObject({ code: 'too_large' });
});

test('one 429 holds back every pull from that registry, but no read of a running image', async () => {
  const fake = await start();
  const { open, read } = clientOf(fake.host);
  fake.behaviour = inOrder(
    status(429, { 'retry-after': new Date(Date.now() + 280_000).toUTCString() }),
  );
  const stop = new AbortController();
  const pulls = [];
  for (const name of ['first', 'second']) {
    const waiting = new Promise((log) =>
      pulls.push(open(name).manifest('1', { signal: stop.signal, log })),
    );
    expect(await waiting).toMatch(/asks for fewer requests; waiting 2\d\d s/);
  }
  expect(await read(5, 10)).toEqual(layer.data.subarray(5, 15));
  expect(fake.requestsFor('/1')).toHaveLength(1);
  stop.abort(new Error('enough'));
  await Promise.all(pulls.map((pull) => expect(pull).rejects.toThrow('enough')));
});

test('a short 429 is waited out, and a long one is reported', async () => {
  const fake = await start();
  const { manifest } = clientOf(fake.host);
  fake.behaviour = inOrder(status(429), status(429, { 'retry-after': '0' }));
  await manifest();
  fake.behaviour = inOrder(status(429, { 'retry-after': '21600' }));
  await expect(manifest()).rejects.toMatchObject({
    code: 'limit_exceeded',
    message: expect.stringContaining('21600 s'),
  });
  await manifest();
});

test('a download that breaks goes on from where it was, for as long as it gains', async () => {
  const fake = await start();
  fake.behaviour = inOrder(...Array(8).fill(partly(300_000, 'cut')));
  // The client may drop what it had buffered when the connection broke.
  expect(await clientOf(fake.host).download()).toBe(blob.digest);
  expect(fake.requests).toHaveLength(9);
  expect(fake.requests.at(-1)!.headers.range).toMatch(/^bytes=[12]\d{6}-2999999$/);
});

test('a download that stalls is taken up again, even from a registry that ignores ranges', async () => {
  const fake = await start();
  fake.behaviour = inOrder(partly(300_000, 'stall'), (_, response) => response.end(layer.data));
  expect(await clientOf(fake.host, { stallMs: 200 }).download()).toBe(blob.digest);
});

test('a download that never ends well says so', async () => {
  const fake = await start();
  const { download, read } = clientOf(fake.host);
  fake.behaviour = (_, response) => {
    response.write(layer.data.subarray(0, 1000));
    response.end();
  };
  await expect(download()).rejects.toThrow(/is truncated after 1000 of 3000000 bytes/);
  fake.behaviour = (_, response) => {
    response.write(layer.data);
    response.end('more');
  };
  await expect(download()).rejects.toThrow(/is too long/);
  await expect(read(0, 10)).rejects.toThrow(/ignores range requests/);
  fake.behaviour = status(206, { 'content-range': `bytes 0-9/${blob.size}` });
  await expect(read(10, 10)).rejects.toThrow(/wrong range/);
});

test('a signed URL gets no credentials, and is reused until it expires', async () => {
  const [fake, storage] = [await start(), await start()];
  let signature = 1;
  fake.behaviour = ({ url, headers }, response) =>
    headers.authorization
      ? response
          .writeHead(307, { location: `${storage.url}${url.pathname}?signature=${signature}` })
          .end()
      : response.writeHead(401, { 'www-authenticate': 'Basic' }).end();
  storage.behaviour = ({ url }, response, serve) =>
    url.search === `?signature=${signature}` ? serve() : response.writeHead(403).end();
  const { read } = clientOf(fake.host);
  for (const offset of [0, 10, 20])
    expect(await read(offset, 10)).toEqual(layer.data.subarray(offset, offset + 10));
  expect(fake.requests).toHaveLength(2);
  signature++;
  expect(await read(30, 10)).toEqual(layer.data.subarray(30, 40));
  expect(fake.requests).toHaveLength(3);

  storage.behaviour = status(401, { 'www-authenticate': `Bearer realm="${storage.url}/token"` });
  await expect(read(0, 10)).rejects.toThrow(/^(?!.*signature).*status 401/);
  expect(storage.requests.filter(({ headers }) => headers.authorization)).toEqual([]);
  expect(storage.requestsFor('token')).toEqual([]);
});

test('HTTPS is never left, and its certificate counts', async () => {
  const [secure, plain] = [await start(certificate), await start()];
  await expect(clientOf(secure.host).manifest()).rejects.toThrow(
    /not trusted .*NODE_EXTRA_CA_CERTS/,
  );
  const { manifest } = clientOf(secure.host, { ca: certificate.cert });
  expect(await manifest()).toEqual(image.manifest.data);
  secure.behaviour = status(302, { location: `${plain.url}/v2/app/manifests/1` });
  await expect(manifest()).rejects.toThrow(/redirects to plain HTTP/);
  secure.behaviour = status(401, { 'www-authenticate': `Bearer realm="${plain.url}/token"` });
  await expect(manifest()).rejects.toThrow(/sends logins to plain HTTP/);
  expect(plain.requests).toEqual([]);
  secure.behaviour = status(302, { location: 'again' });
  await expect(manifest()).rejects.toThrow(/redirects more than 10 times/);
});

test('a proxy carries all but loopback, and plain HTTP needs leave', async () => {
  const [secure, plain] = [await start(certificate), await start()];
  const tunnels: string[] = [];
  // Whatever name is asked for, the tunnel leads to one of the two fakes.
  const proxy = createServer().on('connect', ({ url = '' }, socket) => {
    tunnels.push(url);
    const { port } = new URL(url.endsWith(':443') ? secure.url : plain.url);
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    pipeline(socket, connect(Number(port), '127.0.0.1'), socket, () => undefined);
  });
  await once(proxy.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void proxy.close());
  const address = `127.0.0.1:${(proxy.address() as AddressInfo).port}`;
  const options = {
    env: { https_proxy: address, HTTP_PROXY: `http://${address}` },
    ca: certificate.cert,
  };

  await clientOf(plain.host, options).manifest();
  await clientOf('registry.test', options).manifest();
  expect(tunnels).toEqual(['registry.test:443']);
  await expect(clientOf('registry.test:5000', options).manifest()).rejects.toThrow(
    /does not speak HTTPS/,
  );
  const allowed = clientOf('registry.test:5000', {
    ...options,
    insecureRegistries: ['registry.test:5000'],
  });
  expect(await allowed.manifest()).toEqual(image.manifest.data);
});

test('a download that crawls is ended, though it is never silent', async () => {
  const fake = await start();
  fake.behaviour = (_, response) => {
    const drip = setInterval(() => response.write('x'), 5);
    response.on('close', () => clearInterval(drip));
  };
  await expect(clientOf(fake.host, { rateWindowMs: 50 }).download()).rejects.toThrow(/too slow/);
  expect(fake.requestsFor(blob.digest)).toHaveLength(1);
});
