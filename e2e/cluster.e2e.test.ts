import { once } from 'node:events';
import { readdirSync, rmSync } from 'node:fs';
import { createServer, request as forward, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { openObjectStore, storeSettings, type ObjectStore } from '@offshoot/object-store';
import { startS3, startStack, waitFor, type Stack } from '@offshoot/testing';
import * as z from 'zod';
import { startWitness } from './witness';

// Two real nodes on real S3. `npm run test:firecracker` runs this file too.
const NODES = ['node-1', 'node-2'];
let s3: Awaited<ReturnType<typeof startS3>>;
let bucket: ObjectStore;
let gate: Server;
/** While it is set, S3 serves reads and refuses writes, so no upload can end. */
let refusesWrites = false;
let stack: Stack;
let blobsOfBase: string[];

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const get = (id: string) => call('sandbox.get', { id });
const otherThan = (nodeId: string) => NODES.find((each) => each !== nodeId)!;
const hostOf = (nodeId: string) => nodeId.replace('node', 'vm-host');
const stored = (id: string) => waitFor(async () => (await get(id)).durability === 'store');
const filesOf = (nodeId: string, folder: string) =>
  readdirSync(join(stack.home, 'nodes', nodeId, folder));

async function restartWithout(...folders: string[]) {
  await stack.down();
  for (const folder of folders) rmSync(join(stack.home, folder), { recursive: true });
  await stack.up(NODES.length);
}

beforeAll(async () => {
  s3 = await startS3();
  bucket = openObjectStore(z.object(storeSettings).parse(s3.env));
  gate = createServer((request, response) => {
    const { method, headers, url } = request;
    if (refusesWrites && !['GET', 'HEAD'].includes(method!)) {
      return void request.resume().on('end', () => response.writeHead(503).end());
    }
    const onward = forward(`${s3.env.OFFSHOOT_S3_ENDPOINT}${url}`, { method, headers }, (answer) =>
      answer.pipe(response.writeHead(answer.statusCode!, answer.headers)),
    );
    request.pipe(onward.on('error', () => response.destroy()));
  }).listen(0, '127.0.0.1');
  await once(gate, 'listening');
  stack = await startStack({
    nodes: NODES.length,
    env: {
      ...s3.env,
      OFFSHOOT_S3_ENDPOINT: `http://127.0.0.1:${(gate.address() as AddressInfo).port}`,
      OFFSHOOT_POOL_SIZE: '1',
      OFFSHOOT_LEASE_MS: '10000',
      OFFSHOOT_COLLECT_GRACE_MS: '8000',
      OFFSHOOT_COLLECT_EVERY_MS: '1000',
    },
  });
  await call('template.prepare', { images: ['base'], waitMs: 3600_000 });
  blobsOfBase = await bucket.list('blobs/sha256');
});
afterEach(() => {
  refusesWrites = false;
  return stack.deleteAll();
});
afterAll(async () => {
  await stack?.stop();
  gate?.close().closeAllConnections();
  await s3?.stop();
});

test('until an upload ends, other nodes read from the origin; and it goes on after a crash', async () => {
  const { id, nodeId: origin } = await call('sandbox.create', { template: 'base' });
  const other = otherThan(origin);
  const witness = await startWitness(stack, id);
  refusesWrites = true;
  expect(await call('sandbox.pause', { id })).toMatchObject({ durability: 'node', stored: null });
  expect(await call('sandbox.resume', { id, nodeId: other })).toMatchObject({ nodeId: other });
  await witness(id, 1);

  const { sandboxes } = await call('sandbox.fork', { id, count: 2, spread: true });
  expect(sandboxes.map(({ nodeId }) => nodeId).sort()).toEqual(NODES);
  for (const child of sandboxes) await witness(child.id, 2);

  expect(await call('sandbox.pause', { id })).toMatchObject({ durability: 'node' });
  await stack.restart(hostOf(other));
  expect(await get(id)).toMatchObject({ state: 'paused', durability: 'node' });
  refusesWrites = false;
  await stored(id);
  await waitFor(() => NODES.every((node) => filesOf(node, 'staged').length === 0));

  // The children's lenders have let go, so what they have not read yet comes from the store.
  for (const child of sandboxes) await witness(child.id, 3);
  await call('sandbox.resume', { id, nodeId: origin });
  await witness(id, 2);
});

test('a drain moves a running sandbox, with its processes and its exec in flight', async () => {
  const { id, nodeId: origin, deadline } = await call('sandbox.create', { template: 'base' });
  const witness = await startWitness(stack, id);
  const inFlight = stack.exec(
    id,
    ': >/tmp/began; until [ -e /tmp/go ]; do sleep 0.2; done; echo end',
  );
  await waitFor(() => call('file.stat', { id, path: '/tmp/began' }));
  await stack.cli('node', 'drain', origin);
  try {
    expect(await get(id)).toMatchObject({ state: 'running', nodeId: otherThan(origin), deadline });
    const { nodes } = await call('node.list', {});
    expect(nodes.find((node) => node.id === origin)).toMatchObject({ state: 'draining' });
    await call('file.write', { id, path: '/tmp/go', data: '' });
    expect(await inFlight).toMatchObject({ exitCode: 0, stdout: 'end\n' });
    await witness(id, 1);
    expect((await call('sandbox.create', { template: 'base' })).nodeId).toBe(otherThan(origin));
  } finally {
    await stack.cli('node', 'undrain', origin);
  }
});

test("a silent node's sandbox comes back elsewhere from its checkpoint, and says so", async () => {
  const made = await call('sandbox.create', { template: 'base', onLost: 'recover' });
  const { id, nodeId: origin } = made;
  const witness = await startWitness(stack, id);
  const { stored } = await call('sandbox.checkpoint', { id, durable: true });
  await witness(id, 1);
  await witness(id, 2);

  const { pid } = await stack.ready(hostOf(origin));
  process.kill(pid, 'SIGSTOP');
  try {
    const recovered = await waitFor(async () => {
      const sandbox = await get(id);
      return sandbox.state === 'running' && sandbox.recovery !== null && sandbox;
    });
    expect(recovered).toMatchObject({
      nodeId: otherThan(origin),
      recovery: { count: 1, capturedAt: stored!.capturedAt },
    });
    await witness(id, 1);
  } finally {
    process.kill(pid, 'SIGCONT');
  }
  await waitFor(async () => {
    const node = (await call('node.list', {})).nodes.find((each) => each.id === origin);
    return node?.state === 'ready' && node.sandboxes === 0;
  });
  await witness(id, 2);
});

test('the bucket alone brings back durable pauses, steps and named snapshots', async () => {
  const id = await stack.create({ labels: { team: 'x' }, history: true });
  const witness = await startWitness(stack, id);
  await stack.sh(id, 'echo first');
  const template = await call('sandbox.snapshot', { id, name: 'kept', durable: true });
  expect(template.durability).toBe('store');
  await witness(id, 1);
  expect(await call('sandbox.pause', { id, durable: true })).toMatchObject({ durability: 'store' });
  const { steps } = await waitFor(async () => {
    const history = await call('history.list', { id });
    return history.steps.every(({ durability }) => durability === 'store') && history;
  });

  await restartWithout('nodes', 'redis', 'nats', 'image-cache');
  expect(await waitFor(() => get(id))).toMatchObject({
    state: 'paused',
    durability: 'store',
    labels: { team: 'x' },
  });
  await waitFor(() => call('sandbox.resume', { id }));
  await witness(id, 2);
  expect(await call('history.list', { id })).toEqual({ steps, head: 1, next: null });
  await call('sandbox.rewind', { id, step: 1 });
  await witness(id, 1);
  await witness(await stack.create({ template: 'kept' }), 1);
  await call('template.delete', { name: 'kept' });
});

test('what nothing needs any more is collected, from the bucket and from the nodes', async () => {
  const parent = await call('sandbox.create', { template: 'base' });
  const witness = await startWitness(stack, parent.id);
  const { sandboxes } = await call('sandbox.fork', { id: parent.id, count: 2, spread: true });
  const { id } = sandboxes.find(({ nodeId }) => nodeId !== parent.nodeId)!;
  for (const each of [parent, ...sandboxes]) {
    if (each.id !== id) await call('sandbox.delete', { id: each.id });
  }
  // Only a running guest names the fork's blobs now. They outlast the rubbish of earlier tests.
  await waitFor(() => filesOf(parent.nodeId, 'staged').length === 0);
  const marker = await stack.create();
  const before = await bucket.list('blobs/sha256');
  await call('sandbox.pause', { id: marker, durable: true });
  const rubbish = (await bucket.list('blobs/sha256')).filter((key) => !before.includes(key));
  await call('sandbox.delete', { id: marker });
  await waitFor(async () => !(await bucket.list('blobs/sha256')).some((k) => rubbish.includes(k)));
  await call('sandbox.pause', { id, durable: true });
  await call('sandbox.resume', { id, nodeId: parent.nodeId });
  await witness(id, 1);

  await stack.deleteAll();
  await waitFor(async () => `${await bucket.list('blobs/sha256')}` === `${blobsOfBase}`);
  for (const node of NODES) {
    for (const folder of ['snapshots', 'layers', 'staged', 'loans']) {
      await waitFor(() => filesOf(node, folder).length === 0);
    }
  }
});
