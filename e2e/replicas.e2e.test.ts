// Two replicas of every service, on real S3. What a test kills stays dead until that test has ended.
import { randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { connect, uploadSourceOf } from '@offshoot/sdk';
import { busybox, digestOf, dockerArchive, makeImage, tarOf } from '@offshoot/test-images';
import { startS3, startStack, waitFor, type Stack } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test } from 'vitest';
import { startWitness } from './witness';

const SERVICES = ['gateway', 'scheduler', 'snapshot-store', 'image-cache', 'metering'];
const HOUR_MS = 3600_000;
/** In the image, where nothing reads it before the last test. */
const COLD = randomBytes(4 * 2 ** 20);
const killed = new Map<string, number>();
let s3: Awaited<ReturnType<typeof startS3>>;
let stack: Stack;
let supervisor: number;

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const create = () => stack.create({ template: 'small' });
const replicasOf = (service: string) => [service, `${service}-2`];

/** The supervisor is held first, or the work could be that of a restarted process. */
async function kill(name: string) {
  const { pid } = await stack.ready(name);
  process.kill(supervisor, 'SIGSTOP');
  process.kill(pid, 'SIGKILL');
  killed.set(name, pid);
}

async function revive() {
  process.kill(supervisor, 'SIGCONT');
  for (const [name, pid] of killed) await stack.ready(name, pid);
  killed.clear();
}

/** The sum of a metric's series, on the Prometheus endpoint at `url`. */
async function metric(url: string, name: string) {
  const lines = (await (await fetch(`${url}/metrics`)).text()).split('\n');
  return lines
    .filter((line) => line.startsWith(name))
    .reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
}

async function imageCaches() {
  const names = replicasOf('image-cache');
  return Promise.all(names.map(async (name) => ({ name, ...(await stack.ready(name)) })));
}

async function upload(data: Buffer) {
  const source = await uploadSourceOf(data);
  await stack.client.uploadMissing([source]);
  return source.digest;
}

beforeAll(async () => {
  s3 = await startS3();
  stack = await startStack({ replicas: 2, env: { ...s3.env, OFFSHOOT_POOL_SIZE: '1' } });
  supervisor = JSON.parse(readFileSync(join(stack.home, 'run.json'), 'utf8')).supervisor.pid;
  // As a user's does, this client repeats a call that fails as retryable.
  await stack.client.close();
  stack.client = await stack.connect('nats', HOUR_MS);
  const image = makeImage({ layers: [busybox(), [{ path: 'cold', data: COLD }]] });
  const archive = await upload(dockerArchive({ 'small:1': image }));
  const job = await call('template.pull', {
    upload: archive,
    name: 'small',
    boot: true,
    waitMs: HOUR_MS,
  });
  expect(job).toMatchObject({ state: 'succeeded' });
});
afterEach(async () => {
  await revive();
  await stack.deleteAll();
});
afterAll(async () => {
  await stack?.stop();
  await s3?.stop();
});

test('work goes on as each service loses a replica, and running time is counted once', async () => {
  const startedMs = Date.now();
  const id = await create();
  const witness = await startWitness(stack, id);
  const seconds = async () => (await call('usage.get', { sandboxId: id })).runningSeconds;
  let counted = 0;
  for (const [round, service] of SERVICES.entries()) {
    await kill(service);
    expect(await call('sandbox.pause', { id, durable: true })).toMatchObject({
      durability: 'store',
    });
    await call('sandbox.resume', { id });
    await witness(id, round + 1);
    expect((await call('job.list', {})).jobs).toMatchObject([{ state: 'succeeded' }]);
    await waitFor(async () => (await seconds()) > counted);
    counted = await seconds();
  }
  expect(await stack.sh(await create(), 'echo new')).toBe('new');
  await call('sandbox.delete', { id });
  const livedSeconds = (Date.now() - startedMs) / 1000;

  await revive();
  // Once the last run's end has arrived the sum stands still, whichever replica gives it.
  const total = await waitFor(async () => {
    const sums = new Set<number>();
    for (let ask = 0; ask < 10; ask++) sums.add(await seconds());
    return sums.size === 1 && [...sums][0];
  });
  expect(total).toBeGreaterThan(counted);
  expect(total).toBeLessThan(livedSeconds);
});

test('a key holds across gateways, also when one dies under its request', async () => {
  const [first, second] = await Promise.all(
    replicasOf('gateway').map(async (name) => {
      const { url } = await stack.ready(name);
      const client = await connect({
        url,
        apiKey: stack.variables.OFFSHOOT_API_KEY,
        retryForMs: 0,
      });
      onTestFinished(() => client.close());
      return client;
    }),
  );
  const keyed = { idempotencyKey: randomUUID() };
  const twins = await Promise.all(
    [first, second].map((client) => client.call('sandbox.create', { template: 'small' }, keyed)),
  );
  const { id } = twins[0];
  expect(twins[1]).toEqual(twins[0]);
  expect((await call('sandbox.list', {})).sandboxes).toMatchObject([{ id }]);

  const script = 'echo ran >>/runs; until [ -e /go ]; do sleep 0.1; done; cat /runs';
  const exec = (client) => client.call('sandbox.exec', { id, script }, { idempotencyKey: id });
  const cutOff = exec(first).catch((error) => error);
  await waitFor(() => stack.sh(id, 'cat /runs'));
  await kill('gateway');
  expect(await cutOff).toMatchObject({ retryable: true });
  const retry = exec(second);
  await stack.sh(id, 'touch /go');
  expect(await retry).toMatchObject({ exitCode: 0, stdout: 'ran\n' });
});

test('a build whose replica dies is finished by the other, under a reader of its log', async () => {
  let asked = 0;
  const site = createServer((_request, response) => asked++ > 0 && response.end('fetched'));
  await once(site.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => site.close().closeAllConnections());
  // Several pieces, each to whichever replica NATS picks.
  const data = randomBytes(3 * 2 ** 20);
  const { id } = await call('template.build', {
    name: 'built',
    context: await upload(tarOf([{ path: 'data', data }])),
    dockerfile: `FROM small\nADD http://127.0.0.1:${(site.address() as AddressInfo).port}/note /\nCOPY data /`,
  });
  const events = (async () => {
    const all = [];
    for await (const event of stack.client.followJob({ id })) all.push(event);
    return all;
  })();
  await waitFor(() => asked > 0);
  for (const { name, url } of await imageCaches()) {
    if ((await metric(url, 'offshoot_jobs_running')) > 0) await kill(name);
  }
  expect(killed.size).toBe(1);

  expect((await events).at(-1)).toMatchObject({ job: { state: 'succeeded' } });
  expect(await events).toContainEqual({
    type: 'log',
    line: expect.stringMatching(/takes this job up/),
  });
  const seen = await stack.sh(
    await stack.create({ template: 'built' }),
    'cat /note; sha256sum </data',
  );
  expect(seen).toBe(`fetched${digestOf(data).slice('sha256:'.length)}  -`);
});

test("a guest's cold read waits for S3, and needs no NATS, no Redis and only one image-cache", async () => {
  const id = await create();
  const [lost, { url }] = await imageCaches();
  const fetched = () => metric(url, 'offshoot_image_fetched_bytes');
  const script = 'sha256sum </dev/null >/dev/null; echo ready; read -r go; sha256sum </cold';
  const { commandId } = await call('command.start', { id, script, openStdin: true });
  await call('command.read', { id, commandId, waitMs: 60_000 });
  const before = await fetched();

  await s3.kill();
  await call('command.write', { id, commandId, data: 'go\n' });
  for (const name of [lost.name, 'redis', 'nats']) await kill(name);
  await s3.restart();
  await waitFor(async () => (await fetched()) - before > COLD.length * 0.75);

  await revive();
  const { stdout, exit } = await waitFor(async () => {
    const page = await call('command.read', { id, commandId });
    return page.exit !== null && page;
  });
  expect(exit).toMatchObject({ exitCode: 0 });
  expect(atob(stdout.data)).toContain(digestOf(COLD).slice('sha256:'.length));
});
