import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { afterEach, beforeEach, expect, it } from 'vitest';
import { Home } from './home';
import { tryLock } from './lock';
import { LogFile, MAX_LOG_BYTES } from './log-file';
import { natsConfig, planStack } from './plan';
import { identify, isAlive } from './process-identity';
import { readRun } from './run-record';
import { clientVariables, readSettings, settle } from './settings';
import { wantedStore } from './store-choice';

let home;
beforeEach(() => {
  home = new Home(fs.mkdtempSync(`${tmpdir()}/offshoot-home-`));
});
afterEach(() => fs.rmSync(home.dir, { recursive: true }));

const mode = (path) => fs.statSync(path).mode & 0o777;
const quiet = () => {};

it('makes an empty folder private, and leaves a shared one alone', () => {
  fs.chmodSync(home.dir, 0o755);
  fs.writeFileSync(home.path('theirs'), '');
  expect(() => home.prepare()).toThrow('a folder of its own');
  expect(mode(home.dir)).toBe(0o755);
  fs.rmSync(home.path('theirs'));
  home.prepare();
  expect(mode(home.dir)).toBe(0o700);
});

it('gives the lock to one holder at a time', () => {
  const lock = tryLock(home);
  expect([lock, tryLock(home)]).toEqual([expect.any(Number), null]);
  fs.closeSync(lock);
  fs.closeSync(tryLock(home));
});

it('keeps credentials, nodes and the ports that are still free', async () => {
  const first = await settle(home, { nodes: 2 }, quiet);
  expect(first.apiKey).toMatch(/^e2b_[0-9a-f]{40}$/);
  expect(mode(home.settingsFile)).toBe(0o600);
  expect(await settle(home, {}, quiet)).toEqual(first);
  await expect(settle(home, { nodes: 1 }, quiet)).rejects.toThrow('has 2 nodes');

  const squatter = createServer().listen(first.ports.nats, '127.0.0.1');
  await once(squatter, 'listening');
  const reports = [];
  await expect(settle(home, { port: first.ports.nats }, quiet)).rejects.toThrow('is in use');
  const second = await settle(home, {}, (message) => reports.push(message));
  squatter.close();
  expect(second).toEqual({ ...first, ports: { ...first.ports, nats: expect.any(Number) } });
  expect(reports).toEqual([expect.stringContaining(`nats moves to ${second.ports.nats}`)]);
});

it('refuses settings that it cannot read, and takes a torn run record for none', () => {
  fs.writeFileSync(home.settingsFile, '{"version": 2}');
  expect(() => readSettings(home)).toThrow('newer Offshoot');
  fs.writeFileSync(home.runFile, '');
  expect(readRun(home)).toBeNull();
});

it('knows a process from one with the same pid, in this boot or another', () => {
  const me = identify(process.pid);
  const others = [
    { ...me, startTicks: me.startTicks - 1 },
    { ...me, bootId: 'earlier' },
  ];
  expect([me, ...others].map(isAlive)).toEqual([true, false, false]);
});

it('gives each service its own secrets, and no variable of a client', async () => {
  const settings = await settle(home, {}, quiet);
  const env = { ...clientVariables(settings), OFFSHOOT_PORT: '1', OTEL_X: 'kept' };
  const secrets = [
    'apiKey',
    'clusterToken',
    'redisPassword',
    'natsClientPassword',
    'natsServicesPassword',
  ];
  const seen = {};
  for (const part of planStack(home, settings, env).filter(({ server }) => !server)) {
    const launch = part.prepare();
    const user = part.name.replace('vm-host-', 'vm-host.node-');
    expect(launch.env).toMatchObject({ OTEL_X: 'kept', OFFSHOOT_NATS_USER: user });
    const port = part.name === 'gateway' ? `${settings.ports.gateway}` : undefined;
    expect(launch.env.OFFSHOOT_PORT).toBe(port);
    seen[part.name] = secrets.filter((name) => JSON.stringify(launch).includes(settings[name]));
  }
  expect(seen).toEqual({
    gateway: ['apiKey', 'clusterToken', 'redisPassword'],
    scheduler: ['redisPassword'],
    'snapshot-store': ['clusterToken', 'redisPassword'],
    'image-cache': ['clusterToken', 'redisPassword'],
    metering: [],
    'vm-host-1': ['clusterToken'],
  });
});

it('runs replicas, and gives the keys of the store only to those that use it', async () => {
  const env = { OFFSHOOT_STORE_URL: 's3://bucket/a/\r', AWS_SECRET_ACCESS_KEY: 'key' };
  const settings = await settle(home, { replicas: 2, store: wantedStore(env) }, quiet);
  const keyed = planStack(home, settings, env)
    .filter((part) => !part.server && part.prepare().env.AWS_SECRET_ACCESS_KEY)
    .map((part) => [part.name, part.prepare().env.OFFSHOOT_STORE_URL]);
  const names = ['snapshot-store', 'snapshot-store-2', 'image-cache', 'image-cache-2'];
  expect(keyed).toEqual(names.map((name) => [name, 's3://bucket/a']));
});

it('remembers its store, and refuses another', async () => {
  const store = { url: 's3://bucket', endpoint: 'http://127.0.0.1:1' };
  await settle(home, { store }, quiet);
  expect((await settle(home, { store: wantedStore({}) }, quiet)).store).toEqual(store);
  for (const other of [{ url: 's3://other' }, { endpoint: 'http://127.0.0.1:2' }]) {
    await expect(settle(home, { store: other }, quiet)).rejects.toThrow(
      'objects in s3://bucket at',
    );
  }
  fs.rmSync(home.settingsFile);
  await settle(home, {}, quiet);
  await expect(settle(home, { store }, quiet)).rejects.toThrow('objects in file:');
  expect(() => wantedStore({ OFFSHOOT_STORE_URL: '/a/folder' })).toThrow('must be file:///');
  expect(() => wantedStore({ OFFSHOOT_STORE_URL: 's3://a:b@bucket' })).toThrow('hold no keys');
});

it('asks NATS to sync only where it knows how', async () => {
  const settings = await settle(home, {}, quiet);
  const sync = (...version) => JSON.parse(natsConfig(settings, version)).jetstream.sync_interval;
  expect([sync(2, 9), sync(2, 10), sync(3, 0)]).toEqual([undefined, 'always', 'always']);
});

it('bounds a log while its process keeps writing', () => {
  const log = new LogFile(home.path('x.log'));
  const fd = log.openForAppend();
  fs.writeSync(fd, `${'x'.repeat(MAX_LOG_BYTES)}\nnewest\n`);
  log.trim();
  fs.writeSync(fd, '{"level":"fatal","msg":"why"}\nnull\n');
  fs.closeSync(fd);
  expect(fs.readFileSync(`${log.path}.1`, 'utf8')).toBe('newest\n');
  expect(fs.statSync(log.path).size).toBeLessThan(100);
  expect(log.lastWords()).toBe('why');
});
