import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { blobKey, snapshotStoreCalls as calls, type BlobRef } from '@offshoot/contracts';
import { fakeImage, fakeManifest, waitFor } from '@offshoot/testing';
import {
  blobOf,
  holdAt,
  HOUR_MS,
  layerOf,
  named,
  OPTIONS,
  portable,
  useServers,
  type Rig,
} from '../test-rig';

const { openRig } = useServers();
const GRACE_MS = OPTIONS.graceMs;

async function put(rig: Rig, ...texts: string[]): Promise<void> {
  for (const text of texts) await rig.put(blobOf(text));
}
/** Each blob here is its own name. */
async function left(rig: Rig): Promise<string[]> {
  const keys = await rig.store.list('blobs/sha256');
  return (await Promise.all(keys.map((key) => rig.store.get(key)))).map(String).sort();
}
const register = (rig: Rig, name: string, layers: BlobRef[]) =>
  rig.call(calls.register, {
    project: 'default',
    names: [name],
    source: 'test',
    sizes: {},
    image: fakeImage({ layers }),
  });
const retain = (rig: Rig, text: string, forMs = 0) =>
  rig.call(calls.retain, { digests: [blobOf(text).digest], forMs });

async function condemn(rig: Rig, text: string): Promise<void> {
  await put(rig, text);
  await rig.collect();
  rig.pass(GRACE_MS + 1000);
}

/** Also puts its blobs: `NAME memory` and `NAME pack`. */
async function settleBoot(rig: Rig, name: string, image: string[]): Promise<{ key: string }> {
  await put(rig, `${name} memory`, `${name} pack`);
  const [disk, memory] = [image.map(blobOf).map(layerOf), [layerOf(blobOf(`${name} memory`))]];
  const boot = {
    version: 1,
    manifest: fakeManifest({ id: name, disk, memory }),
    deviceState: '',
    imageTop: disk.at(-1)?.digest,
    startup: { pack: { blob: blobOf(`${name} pack`), ranges: [] }, memory: [] },
  };
  const key = blobOf(name).digest.slice(-64);
  await rig.call(calls.settleBoot, { key, nodeId: 'node-1', boot: boot as any });
  return { key };
}

test('every kind of root keeps its blobs, and the rest go after the grace period', async () => {
  const rig = await openRig();
  const held = ['held 1', 'held 2', 'held 3'];
  await put(rig, 'built in', 'image', 'pending', 'leased', 'garbage', ...held);
  await register(rig, 'web', [blobOf('image')]);
  await rig.publish(portable('stored', named('stored')));
  await rig.call(calls.commit, portable('pending', named('pending')).manifest);
  await retain(rig, 'leased', 3 * HOUR_MS);
  for (const text of held) rig.nodes['node-2'].holds.set(blobOf(text).digest, Infinity);

  const garbage = { count: 1, bytes: 'garbage'.length };
  expect((await rig.collect()).lastRound).toMatchObject({ condemned: garbage });
  rig.pass(GRACE_MS / 2);
  expect((await rig.collect()).lastRound).toMatchObject({ condemned: garbage });
  rig.pass(GRACE_MS);
  expect(await rig.collect()).toMatchObject({
    snapshots: { stored: 1, pending: 1 },
    images: 1,
    blocked: [],
    lastRound: { deleted: garbage, condemned: { count: 0 }, blobs: { count: 8 } },
  });

  rig.nodes['node-2'].holds.clear();
  for (const name of ['web', 'stored', 'pending']) await rig.operate('template.delete', { name });
  rig.pass(HOUR_MS);
  await rig.collectFully();
  expect(await left(rig)).toEqual(['built in']);
});

test('a boot snapshot goes with its image’s last template, or when long unused', async () => {
  const rig = await openRig();
  await register(rig, 'web', ['built in', 'web'].map(blobOf));
  const base = await settleBoot(rig, 'base', ['built in']);
  await settleBoot(rig, 'web', ['built in', 'web']);
  expect((await rig.collectFully()).boots).toBe(2);

  await rig.operate('template.delete', { name: 'web' });
  rig.nodes['node-1'].holds.set(blobOf('web memory').digest, Infinity);
  expect((await rig.collectFully()).boots).toBe(2);
  rig.nodes['node-1'].holds.clear();
  await rig.collectFully();
  expect(await left(rig)).toEqual(['base memory', 'base pack']);

  rig.pass(0.8 * OPTIONS.bootUnusedMs);
  await rig.call(calls.findBoot, base);
  rig.pass(0.8 * OPTIONS.bootUnusedMs);
  expect((await rig.collect()).boots).toBe(1);
  rig.pass(0.8 * OPTIONS.bootUnusedMs);
  await rig.collectFully();
  expect([await left(rig), await rig.store.list('boots')]).toEqual([[], []]);
});

test('a silent node protects what it could hold, and in the end only what it reported', async () => {
  const rig = await openRig();
  const node = rig.nodes['node-1'];
  await put(rig, 'reported', 'unreported');
  await register(rig, 'web', [blobOf('unreported')]);
  node.holds.set(blobOf('reported').digest, Infinity);
  await rig.collect();
  node.silentSince = new Date().toISOString();
  await rig.operate('template.delete', { name: 'web' });
  expect((await rig.collectFully()).blocked).toEqual([expect.stringContaining('node node-1')]);
  expect(await left(rig)).toEqual(['reported', 'unreported']);

  rig.pass(OPTIONS.silentMs);
  expect([(await rig.collect()).blocked, await left(rig)]).toEqual([[], ['reported']]);
  rig.listed = ['node-2'];
  await rig.collectFully();
  expect(await left(rig)).toEqual([]);
});

test('a node that is down does not protect what was stored long after', async () => {
  const rig = await openRig();
  rig.nodes['node-1'].silentSince = new Date(Date.now() - HOUR_MS).toISOString();
  await put(rig, 'later');
  await rig.collectFully();
  expect(await left(rig)).toEqual([]);
});

test('nothing is deleted for a grace period after a loss of Redis', async () => {
  const rig = await openRig();
  await condemn(rig, 'garbage');
  await rig.redis.flushall();
  await rig.collect();
  rig.pass(GRACE_MS / 2);
  expect((await rig.collect()).lastRound?.deleted.count).toBe(0);
  rig.pass(GRACE_MS);
  expect((await rig.collect()).lastRound?.deleted.count).toBe(1);
});

test('an unreadable object stops deletion, unless the index knows what it names', async () => {
  const rig = await openRig();
  const key = 'snapshots/one.json';
  await rig.publish(portable('one', named('one')));
  await rig.store.put(key, Buffer.from('{"version":1,'));
  await put(rig, 'garbage');
  expect(await rig.collectFully()).toMatchObject({ blocked: [], unreadable: [key] });
  expect(await left(rig)).toEqual(['one']);

  await rig.redis.flushall();
  expect((await rig.collectFully()).blocked).toEqual([expect.stringContaining(key)]);
  const fetching = rig.call(calls.fetch, { snapshotId: 'one' });
  await expect(fetching).rejects.toMatchObject({ code: 'corrupt' });
  expect([await left(rig), await rig.store.list('snapshots')]).toEqual([['one'], [key]]);
  await rig.store.delete(key);
  await rig.store.put('boots/any.json', Buffer.from('{'));
  expect(await rig.collectFully()).toMatchObject({ blocked: [], unreadable: ['boots/any.json'] });
  expect(await left(rig)).toEqual([]);
});

test('a template that its replica wrote just before dying is taken in, with its blobs', async () => {
  const rig = await openRig();
  await put(rig, 'image');
  const { reached } = holdAt(rig.replicas, /^after put templates/);
  const registering = register(rig, 'web', [blobOf('image')]).catch(() => 'failed');
  await (await reached).crash();
  expect(await registering).toBe('failed');
  await rig.expireTurns();
  expect([(await rig.collectFully()).images, await left(rig)]).toEqual([1, ['image']]);
});

test('a lease that comes just before a deletion stops it', async () => {
  const rig = await openRig();
  await condemn(rig, 'wanted');
  const { reached, release } = holdAt(rig.replicas, /^after put deleting/);
  const collecting = rig.collect();
  await reached;
  await retain(rig, 'wanted');
  release();
  expect([(await collecting).lastRound?.deleted.count, await left(rig)]).toEqual([0, ['wanted']]);
});

test.each(['stalls', 'stalls while Redis is lost', 'dies'])(
  'an upload waits for a deletion whose replica %s',
  async (fate) => {
    const rig = await openRig();
    await condemn(rig, 'wanted');
    const { reached, release } = holdAt(rig.replicas, /^before delete blobs/);
    const collecting = rig.collect().catch(() => undefined);
    const deleter = await reached;
    if (fate === 'dies') await deleter.crash();
    if (fate.endsWith('lost')) await rig.redis.flushall().then(rig.status);
    if (fate !== 'dies') rig.pass(HOUR_MS);

    let [uploaded, scripts] = [false, 0];
    for (const each of rig.replicas) each.onStep = (step) => step === 'script' && scripts++;
    const uploading = rig.upload(blobOf('wanted')).then(() => (uploaded = true));
    await waitFor(() => uploaded || scripts > 5);
    expect(uploaded).toBe(false);
    if (fate === 'dies') await rig.expireTurns();
    else release();
    await Promise.all([collecting, uploading]);
    await rig.collect();
    expect([await left(rig), await rig.store.list('deleting')]).toEqual([['wanted'], []]);
  },
);

test.each([1, 2])('no writer loses a blob to the collector (seed %i)', async (seed) => {
  const rig = await openRig();
  let state = seed * 7919;
  const below = (limit: number) => (state = (state * 48_271) % 0x7fffffff) % limit;
  const pick = <T>(items: T[]) => items[below(items.length || 1)];
  const pool = Array.from({ length: 12 }, (_, at) => blobOf(`blob ${at}`));
  const templates = new Map<string, BlobRef>();
  const nodes = Object.values(rig.nodes);
  const heldBy = ({ holds }: (typeof nodes)[0]) =>
    [...holds.keys()].filter((digest) => holds.get(digest) === Infinity);
  const needed = () => [...[...templates.values()].map((b) => b.digest), ...nodes.flatMap(heldBy)];
  for (const replica of rig.replicas) {
    replica.onStep = (step) => step !== 'poll' && sleep(below(step.includes('delete') ? 25 : 3));
  }

  const release = (to?: (typeof nodes)[0]) => {
    const from = pick(nodes)!;
    const digest = pick(heldBy(from));
    if (digest) from.holds.set(digest, rig.nowMs());
    if (digest) to?.holds.set(digest, Infinity);
  };
  const remove = async () => {
    const name = pick([...templates.keys()]);
    if (name && templates.delete(name)) await rig.operate('template.delete', { name });
  };
  const writers: ((name: string, blob: BlobRef) => unknown)[] = [
    (name, blob) =>
      rig.publish(portable(name, named(name), [blob])).then(() => templates.set(name, blob)),
    async function importImage(name, blob) {
      await rig.call(calls.retain, { digests: [blob.digest] });
      if (!(await rig.has(blob))) await rig.put(blob);
      await register(rig, name, [blob]);
      templates.set(name, blob);
    },
    function fork() {
      const blob = pick([...templates.values()]);
      if (blob) pick(nodes)!.holds.set(blob.digest, Infinity);
    },
    () => release(pick(nodes)),
    () => release(),
    ...[remove, remove, remove],
  ];

  let deleted = 0;
  for (let round = 0; round < 15; round++) {
    // Garbage is always at hand, so that the writers meet deletions.
    for (const blob of pool) if (below(3) === 0) await rig.put(blob);
    rig.pass((GRACE_MS * below(6)) / 2);
    const writing = [0, 1, 2, 3, 4, 5].map(async (at) => {
      const [write, blob] = [pick(writers)!, pick(pool)!];
      await sleep(below(120));
      await write(`t${round}-${at}`, blob);
    });
    const [status] = await Promise.all([rig.collect(), ...writing]);
    deleted += status.lastRound?.deleted.count ?? 0;
    const stored = await rig.store.list('blobs/sha256');
    expect(needed().filter((digest) => !stored.includes(blobKey(digest)))).toEqual([]);
  }
  expect(deleted).toBeGreaterThan(0);

  while (templates.size > 0) await remove();
  for (const { holds } of nodes) holds.clear();
  await waitFor(async () => (await rig.store.list('snapshots')).length === 0);
  await rig.collectFully();
  expect(await left(rig)).toEqual([]);
});
