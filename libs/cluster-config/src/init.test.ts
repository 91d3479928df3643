import { X509Certificate } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseEnv } from 'node:util';
import { beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { scratchDir } from '@offshoot/testing';
import { initCluster } from './init';

let dir: string;
beforeEach(({ onTestFinished }) => void (dir = scratchDir(onTestFinished)));

const read = (path: string) => readFileSync(join(dir, path), 'utf8');
const env = (party: string) => parseEnv(read(`${party}/env`)) as Record<string, string>;
const names = (party: string) => new X509Certificate(read(`${party}/tls.crt`)).subjectAltName;
const init = async (options = {}) => (await initCluster(dir, options)).changed.sort();
const NATS = ['nats/server-2.9.conf', 'nats/server.conf'];

test('a second run changes nothing, and a new node only what must know of it', async () => {
  await init({ nodes: ['a=10.0.0.1'] });
  expect(await init()).toEqual([]);
  const { secrets } = JSON.parse(read('cluster.json'));
  const own = ['ca.crt', 'env', 'tls.crt', 'tls.key'].map((file) => `vm-host.b/${file}`);
  expect(await init({ nodes: ['a', 'b=b.example'] })).toEqual(['cluster.json', ...NATS, ...own]);
  expect(JSON.parse(read('cluster.json')).secrets).toMatchObject(secrets);
  expect(names('vm-host.a')).toContain('IP Address:10.0.0.1');
  expect(env('vm-host.b')).toMatchObject({ OFFSHOOT_ADVERTISE_HOST: 'b.example' });
  for (const path of readdirSync(dir, { recursive: true, encoding: 'utf8' })) {
    expect(statSync(join(dir, path)).mode & 0o077, path).toBe(0);
  }
});

test('it renews a certificate in its last year, and needs the key of the CA only then', async () => {
  await init();
  const key = read('ca.key');
  rmSync(join(dir, 'ca.key'));
  expect(await init()).toEqual([]);
  vi.setSystemTime(Date.now() + 500 * 24 * 3600_000);
  onTestFinished(() => void vi.useRealTimers());
  await expect(init()).rejects.toThrow(/cannot read .*ca\.key/);
  writeFileSync(join(dir, 'ca.key'), key);
  const changed = await init();
  expect(changed).toContain('gateway/tls.crt');
  expect(changed.filter((path) => !path.endsWith('/tls.crt'))).toEqual([]);
});

test('each party has its own secrets and no others', async () => {
  const { parties } = await initCluster(dir, { tls: false, nodes: ['a'] });
  const secrets = Object.entries<string>(JSON.parse(read('cluster.json')).secrets);
  const held = parties.slice(2).map((party) => {
    const found = secrets.filter(([, secret]) => read(`${party}/env`).includes(secret));
    return [party, found.map(([name]) => name.replace(`nats:${party}`, 'own')).join(' ')];
  });
  expect(Object.fromEntries(held)).toEqual({
    gateway: 'api-key secrets-key cluster-token redis own',
    scheduler: 'redis own',
    'snapshot-store': 'cluster-token redis own',
    'image-cache': 'cluster-token redis own',
    metering: 'own',
    'vm-host.a': 'cluster-token own',
    client: 'api-key own',
  });
});

test('a removed party loses its password, even if it is added again', async () => {
  await init({ tls: false, nodes: ['a'], clients: ['b'] });
  const passwords = ['vm-host.a', 'client-b'].map((party) => env(party).OFFSHOOT_NATS_PASSWORD);
  await expect(init({ removeNodes: ['x'] })).rejects.toThrow('cannot remove vm-host.x');
  await init({ removeNodes: ['a'], nodes: ['a'], removeClients: ['b'] });
  for (const password of passwords) expect(read('nats/server.conf')).not.toContain(password);
  expect(read('nats/server.conf')).toContain(env('vm-host.a').OFFSHOOT_NATS_PASSWORD);
  expect(existsSync(join(dir, 'client-b'))).toBe(false);
});

test('replicas of image-cache on several machines are not advertised under one name', async () => {
  await init({ tls: false });
  expect(env('image-cache').OFFSHOOT_ADVERTISE_HOST).toBe('image-cache');
  await init({ hosts: ['a.example', 'b.example'] });
  expect(env('image-cache').OFFSHOOT_ADVERTISE_HOST).toBeUndefined();
});

test('cluster.json may be saved on Windows, and a slip in it is named', async () => {
  await init({ tls: false });
  const text = read('cluster.json');
  const withText = (edited: string) => (writeFileSync(join(dir, 'cluster.json'), edited), init());
  expect(await withText(`\uFEFF${text.replaceAll('\n', '\r\n')}`)).toEqual(['cluster.json']);
  expect(read('cluster.json')).toBe(text);
  await expect(withText(text.replace('6379', '"6379"'))).rejects.toThrow('redis.port');
  await expect(withText(text.replace('{', '{"host": [],'))).rejects.toThrow('"host"');
  await expect(withText(text.slice(0, -9))).rejects.toThrow('it is not JSON');
});

test.each([
  [{ nodes: ['A_1'] }, '--node "A_1"'],
  [{ nodes: ['a=b c'] }, 'must be a host name or an IP address'],
  [{ removeClients: ['../x'] }, '--remove-client "../x"'],
  [{ nats: ['a', 'b'] }, 'one server, or three or more'],
  [{ redis: 'a:70000' }, '--redis "a:70000"'],
  [{ prefix: 'etc' }, 'must be an absolute path'],
  [{ kubernetes: 'a', tls: false }, 'the manifests need TLS'],
])('%j is refused before anything is written', async (options, message) => {
  await expect(init(options)).rejects.toThrow(message);
  expect(readdirSync(dir)).toEqual([]);
});
