import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { connectNats } from '@offshoot/nats-link';
import { connect, type Client } from '@offshoot/sdk';
import { ConfiguredCluster, TIMEOUT_SCALE, waitFor } from '@offshoot/testing';

// A cluster as `cluster init` makes it for real hosts, with three NATS servers. The tests run in order.
const NATS = [0, 1, 2];
const cluster = new ConfiguredCluster();
const otherCa = join(cluster.root, 'other/ca.crt');
let env: Record<string, string>;
let client: Client;
let id: string;

async function cli(words: string[], more = {}): Promise<string> {
  const program = [join(checkoutRoot(), 'bin/offshoot.js'), ...words];
  const own = {
    OFFSHOOT_HOME: join(cluster.root, 'home'),
    OFFSHOOT_TIMEOUT_SCALE: `${TIMEOUT_SCALE}`,
  };
  const options = { env: { PATH: process.env.PATH, ...own, ...env, ...more } };
  return (await promisify(execFile)(process.execPath, program, options)).stdout.trim();
}

const login = (caPath = env.NODE_EXTRA_CA_CERTS!) => ({
  user: env.OFFSHOOT_NATS_USER,
  password: env.OFFSHOOT_NATS_PASSWORD,
  ca: readFileSync(caPath, 'utf8'),
});
const open = (transport: 'http' | 'nats', caPath?: string) =>
  connect({
    transport,
    url: env.OFFSHOOT_URL,
    apiKey: env.OFFSHOOT_API_KEY,
    retryForMs: 0,
    natsUrl: env.OFFSHOOT_NATS_URL,
    inbox: env.OFFSHOOT_NATS_INBOX,
    ...login(caPath),
  });

async function startNode(nodeId: string) {
  const settings = {
    OFFSHOOT_NODE_DIR: join(cluster.root, nodeId),
    OFFSHOOT_POOL_SIZE: '0',
    OFFSHOOT_NETWORK: 'off',
  };
  await cluster.startService(`vm-host.${nodeId}`, settings);
  await waitFor(async () => {
    const { nodes } = await client.call('node.list', {});
    return nodes.some((node) => node.id === nodeId && node.state === 'ready');
  });
}
const echo = async () =>
  (await client.call('sandbox.exec', { id, script: 'cat /tmp/word' })).stdout;

beforeAll(async () => {
  await cluster.init({ nodes: [`a=${cluster.host}`] }, 3);
  env = cluster.env('client');
  await Promise.all([...NATS.map((index) => cluster.startNats(index)), cluster.startRedis()]);
  const store = { OFFSHOOT_STORE_URL: pathToFileURL(join(cluster.root, 'store')).href };
  await Promise.all([
    cluster.startService('gateway', { OFFSHOOT_PORT: new URL(env.OFFSHOOT_URL!).port }),
    cluster.startService('scheduler'),
    cluster.startService('snapshot-store', store),
    cluster.startService('image-cache', { ...store, OFFSHOOT_IMAGE_CACHE_DIR: 'cache' }),
    cluster.startService('metering'),
    cli(['cluster', 'init', join(cluster.root, 'other')]),
  ]);
  client = await open('nats');
  await startNode('a');
});
afterAll(async () => {
  if (id) await client.call('sandbox.delete', { id }).catch(() => undefined);
  await client?.close();
  await cluster.stop();
});

test('the CLI and the SDK work a sandbox, and a platform hears its events', async () => {
  const link = { url: env.OFFSHOOT_NATS_URL!, timeoutScale: TIMEOUT_SCALE, wait: false };
  const platform = await connectNats({ ...link, ...login() });
  const events = platform.subscribe('offshoot.events.v1.default.>');
  await platform.flush();
  id = await cli(['create', 'base']);
  const { value: event } = await events[Symbol.asyncIterator]().next();
  await platform.close();
  expect(event.subject).toBe(`offshoot.events.v1.default.${id}.running`);

  await cli(['exec', id, '--', 'sh', '-c', 'printf hello >/tmp/word']);
  expect(await echo()).toBe('hello');
  const [file, bytes] = [{ id, path: '/tmp/bytes' }, randomBytes(2 ** 20)];
  await client.upload(file, bytes);
  expect((await buffer(await client.download(file))).equals(bytes)).toBe(true);

  const script = `perl -MIO::Socket -e '$c = IO::Socket::INET->new(LocalPort => 9000, Listen => 1)
    ->accept; local $/; print $c uc <$c>'`;
  await client.call('command.start', { id, script });
  const tunnel = await waitFor(() => client.tunnel({ id, port: 9000 }));
  tunnel.end('half closed');
  expect(`${await buffer(tunnel)}`).toBe('HALF CLOSED');
});

test('a node that is added later takes over a sandbox through the store', async () => {
  await cli(['cluster', 'init', cluster.dir, '--node', `b=${cluster.host}`]);
  await Promise.all(NATS.map((index) => cluster.reloadNats(index)));
  await startNode('b');
  await client.call('sandbox.pause', { id, durable: true });
  expect(await client.call('sandbox.resume', { id, nodeId: 'b' })).toMatchObject({ nodeId: 'b' });
  expect(await echo()).toBe('hello');
});

test('the cluster works without one NATS server, and outlasts the loss of all', async () => {
  const everything = cluster.running().sort();
  const seconds = async () => (await client.call('usage.get', { sandboxId: id })).runningSeconds;
  await cluster.end('nats-0');
  expect(await waitFor(echo)).toBe('hello');
  await waitFor(async () => (await seconds()) > 0);

  await Promise.all(NATS.map((index) => cluster.end(`nats-${index}`)));
  const overHttp = await open('http');
  const refusal = await overHttp.call('sandbox.get', { id }).catch((error) => error);
  await overHttp.close();
  expect(refusal).toMatchObject({ code: 'unavailable', retryable: true });
  await Promise.all(NATS.map((index) => cluster.startNats(index)));
  expect(await waitFor(echo)).toBe('hello');
  await waitFor(async () => (await seconds()) > 0);
  expect(cluster.running().sort()).toEqual(everything);
});

test('no service lacked a right, and none serves plain text', async () => {
  for (const name of cluster.running().filter((each) => !/^(nats|redis)/.test(each))) {
    expect(cluster.log(name)).not.toContain('NATS does not let');
    const [, url] = /"url":"(https:[^"]+)","msg":"ready"/.exec(cluster.log(name))!;
    await expect(fetch(`${url!.replace('https', 'http')}/healthz`)).rejects.toThrow();
  }
  const plain = { OFFSHOOT_REDIS_URL: `redis://${cluster.host}:1` };
  await cluster.end('scheduler');
  await expect(cluster.startService('scheduler', plain)).rejects.toThrow('must be rediss://');
});

test('a client or a service that trusts another authority says so', async () => {
  const distrust = { NODE_EXTRA_CA_CERTS: otherCa };
  await expect(cli(['ls'], distrust)).rejects.toThrow(/cannot trust https:.*NODE_EXTRA_CA_CERTS/);
  await expect(open('nats', otherCa)).rejects.toMatchObject({
    message: expect.stringContaining('the certificate of NATS is refused'),
    retryable: false,
  });
  await expect(cluster.startService('scheduler', distrust)).rejects.toThrow(
    'the certificate of NATS is refused',
  );
  await cluster.startService('scheduler');
});
