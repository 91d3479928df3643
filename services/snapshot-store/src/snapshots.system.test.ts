import { randomBytes } from 'node:crypto';
import { describe, expect, test } from 'vitest';
import {
  blobKey,
  externalKey,
  OffshootError,
  snapshotStoreCalls as calls,
  type SharedBoot,
} from '@offshoot/contracts';
import { fakeImage, fakeManifest, waitFor } from '@offshoot/testing';
import { imageKey } from './images';
import { blobOf, holdAt, HOUR_MS, named, pause, portable, useServers, type Rig } from './test-rig';

const { openRig, redis, s3 } = useServers();
const fails = (work: Promise<unknown>, code: string) =>
  expect(work).rejects.toMatchObject({ code });
const fetched = (rig: Rig, snapshotId: string) => rig.call(calls.fetch, { snapshotId });
const names = async (rig: Rig) =>
  (await rig.operate('template.list', {})).templates.map(({ name }) => name);
const atRest = (rig: Rig) =>
  waitFor(async () =>
    expect((await rig.status()).backlog).toEqual({ reviews: 0, erasures: 0, drops: 0 }),
  );
const register = (rig: Rig, name: string, image = fakeImage()) =>
  rig.call(calls.register, { project: 'default', names: [name], source: 'test', image, sizes: {} });
const key = 'a'.repeat(64);
const boot = (id: string): SharedBoot => ({
  version: 1,
  manifest: fakeManifest({ id }),
  deviceState: '',
  startup: null,
});

describe('an upload', () => {
  test('runs once for a digest, and again if the stored copy has the wrong size', async () => {
    const rig = await openRig();
    const blob = blobOf('layer');
    await Promise.all([1, 2, 3, 4, 5, 6].map(() => rig.upload(blob)));
    expect(rig.reads).toEqual(['0-4']);
    await rig.store.put(blobKey(blob.digest), Buffer.from('lay'));
    await rig.upload(blob);
    expect(String(await rig.store.get(blobKey(blob.digest)))).toBe('layer');
  });

  test('stores nothing that is wrong or cut short, and a retry completes', async () => {
    const rig = await openRig();
    const bytes = randomBytes(20 * 2 ** 20);
    const blob = blobOf(bytes);
    const { respond } = rig;
    rig.respond = (response, sent) => response.end(Buffer.alloc(sent.length));
    await fails(rig.upload(blob), 'corrupt');
    rig.respond = (response, sent) => response.write(sent.subarray(1), () => response.destroy());
    await fails(rig.upload(blob), 'unavailable');
    await fails(rig.upload({ digest: `sha256:${key}`, sizeBytes: 1 }), 'not_found');
    expect(await rig.has(blob)).toBe(false);
    rig.respond = respond;
    await rig.upload(blob);
    expect((await rig.store.get(blobKey(blob.digest)))?.equals(bytes)).toBe(true);
  });

  /** Leaves the first of a blob's two parts in the store, as a replica that died did. */
  async function interrupt(rig: Rig) {
    const bytes = randomBytes(9 * 2 ** 20);
    const { respond } = rig;
    rig.respond = async (response, sent) => {
      if (rig.reads.length === 1) return respond(response, sent);
      rig.respond = respond;
      await rig.replicas[0]!.crash();
      response.destroy();
    };
    await fails(rig.upload(blobOf(bytes)), 'unavailable');
    await Promise.all([rig.expireTurns(), rig.addReplica()]);
    expect(await rig.has(blobOf(bytes))).toBe(false);
    return bytes;
  }

  test('whose replica died is finished by another, which leaves no parts behind', async () => {
    const rig = await openRig(1);
    const bytes = await interrupt(rig);
    await rig.upload(blobOf(bytes));
    expect((await rig.store.get(blobKey(blobOf(bytes).digest)))?.equals(bytes)).toBe(true);
    expect(await rig.store.abortStaleUploads(0)).toBe(0);
  });

  test('that nobody continues is aborted after the grace period', async () => {
    const rig = await openRig(1);
    await interrupt(rig);
    const aborted = async () => (await rig.collect()).lastRound?.abortedUploads;
    expect(await aborted()).toBe(0);
    rig.pass(HOUR_MS);
    expect([await aborted(), await aborted()]).toEqual([1, 0]);
  });
});

describe('a snapshot', () => {
  test('is stored only once all its blobs are, or are in a registry', async () => {
    const rig = await openRig();
    const [own, remote] = [blobOf('own'), blobOf('remote')];
    const snapshot = portable('one', named('warm'), [remote, own]);
    const durability = async () => (await rig.operate('template.get', { name: 'warm' })).durability;
    await fails(rig.call(calls.complete, snapshot), 'wrong_state');
    await rig.call(calls.commit, { ...snapshot.manifest, disk: [{ id: 'plain', fileBytes: 9 }] });
    await rig.store.put(blobKey(own.digest), Buffer.from('ow'));
    expect((await rig.call(calls.complete, snapshot)).missing).toEqual([remote.digest, own.digest]);
    expect([await fetched(rig, 'one'), await durability()]).toEqual([null, 'node']);

    await rig.upload(own);
    await rig.store.put(externalKey(remote.digest), Buffer.from('{}'));
    expect((await rig.call(calls.complete, snapshot)).missing).toEqual([]);
    expect([await fetched(rig, 'one'), await durability()]).toEqual([snapshot, 'store']);
    expect(await rig.call(calls.resolve, { project: 'default', template: 'warm' })).toEqual({
      snapshot: snapshot.manifest,
      stored: true,
    });

    const text = String(await rig.store.get('snapshots/one.json'));
    await rig.store.put('snapshots/one.json', Buffer.from(text.replace('AAAA', 'AAAB')));
    await fails(fetched(rig, 'one'), 'corrupt');
  });

  test('is committed and resolved while the store is away', async () => {
    const rig = await openRig();
    await register(rig, 'web');
    await rig.call(calls.settleBoot, { key, nodeId: 'node-1', boot: boot('made') });
    await s3().kill();
    try {
      await rig.call(calls.commit, portable('one', pause(1)).manifest);
      await rig.call(calls.commit, portable('two', named('warm')).manifest);
      for (const template of ['base', 'web', 'warm']) {
        await rig.call(calls.resolve, { project: 'default', template });
      }
      expect(await rig.call(calls.claimBoot, { key, nodeId: 'node-2' })).toEqual(boot('made'));
      await expect(rig.upload(blobOf('one'))).rejects.toMatchObject({ retryable: true });
    } finally {
      await s3().restart();
    }
    await waitFor(() => rig.publish(portable('one', pause(1))));
  });

  test('is never reported missing while Redis is away, and is still known afterwards', async () => {
    const rig = await openRig();
    const snapshot = portable('one', named('warm'));
    await rig.call(calls.commit, snapshot.manifest);
    const { indexedAt } = await rig.status();
    await redis().kill();
    try {
      const asked = [fetched(rig, 'one'), names(rig), rig.call(calls.complete, snapshot)];
      await Promise.all(asked.map((each) => fails(each, 'unavailable')));
    } finally {
      await redis().restart();
    }
    expect(await waitFor(rig.status)).toMatchObject({ indexedAt, snapshots: { pending: 1 } });
    await waitFor(() => rig.publish(snapshot));
    expect(await waitFor(() => fetched(rig, 'one'))).toEqual(snapshot);
  });

  test('goes when a review says so, and a node that is away holds up only its own', async () => {
    const rig = await openRig();
    rig.nodes['node-1'].silentSince = new Date().toISOString();
    rig.reviewAgain = true;
    await rig.publish(portable('first', pause(1)));
    await rig.publish(portable('second', pause(2), undefined, 'node-2'));
    await rig.publish(portable('third', pause(3), undefined, 'node-2'));
    rig.needless = (id) => id !== 'third';
    await waitFor(() => rig.nodes['node-2'].dropped.has('second'));
    await waitFor(async () =>
      expect(await rig.store.list('snapshots')).toEqual(['snapshots/third.json']),
    );
    await fails(rig.call(calls.complete, portable('first', pause(1))), 'not_found');
    expect(await rig.call(calls.missing, ['first', 'third', 'new'])).toEqual(['new']);

    rig.reviewAgain = false;
    rig.nodes['node-1'].silentSince = null;
    await atRest(rig);
    expect([...rig.nodes['node-1'].dropped]).toEqual(['first']);
  });

  test('leaves no object if it is discarded while its manifest is being written', async () => {
    const rig = await openRig();
    const { reached, release } = holdAt(rig.replicas, /^before put snapshots/);
    const publishing = fails(rig.publish(portable('one', named('warm'))), 'not_found');
    await reached;
    await rig.operate('template.delete', { name: 'warm' });
    await atRest(rig);
    release();
    await publishing;
    await atRest(rig);
    expect(await rig.store.list('snapshots')).toEqual([]);
  });

  test('stays deleted when its node returns after months, and after a loss of Redis', async () => {
    const rig = await openRig();
    const snapshot = portable('one', named('warm'));
    await rig.publish(snapshot);
    rig.nodes['node-1'].silentSince = new Date().toISOString();
    await rig.operate('template.delete', { name: 'warm' });
    await rig.redis.flushall();
    await rig.call(calls.commit, snapshot.manifest);
    expect(await names(rig)).toEqual(['base']);

    rig.pass(31 * 24 * HOUR_MS);
    await atRest(rig);
    await rig.redis.del('snapshot-store:gone:one');
    rig.nodes['node-1'].silentSince = null;
    await fails(rig.publish(snapshot), 'not_found');
    await atRest(rig);
    expect([await names(rig), await rig.store.list('deleted')]).toEqual([['base'], []]);
    expect(rig.nodes['node-1'].dropped.has('one')).toBe(true);
  });

  test('is whole or absent, whichever step of its life a replica dies at', async () => {
    const rig = await openRig(1);
    let [crashAt, crashed] = [0, true];
    while (crashed) {
      const id = `s${++crashAt}`;
      const snapshot = portable(id, named(id));
      const victim = rig.replicas.at(-1)!;
      let steps = 0;
      let replaced: Promise<unknown> | undefined;
      victim.onStep = (step) => {
        if (step === 'poll' || ++steps !== crashAt) return;
        replaced = victim.crash().then(() => Promise.all([rig.expireTurns(), rig.addReplica()]));
      };
      const retried = <T>(work: () => Promise<T>) =>
        waitFor(async () => {
          await replaced;
          const objects = await rig.store.list('snapshots');
          if (objects.length > 0) expect(await rig.has(blobOf(id))).toBe(true);
          return [await work()];
        });
      await retried(() => rig.publish(snapshot));
      expect(await retried(() => fetched(rig, id))).toEqual([snapshot]);
      await retried(() => rig.operate('template.delete', { name: id }, { operationId: id }));
      const after = async () => [
        await rig.store.list('snapshots'),
        await rig.store.list('deleted'),
      ];
      await waitFor(async () => expect(await after()).toEqual([[], []]));
      victim.onStep = () => undefined;
      await replaced;
      expect([await names(rig), rig.nodes['node-1'].dropped.has(id)]).toEqual([['base'], true]);
      crashed = replaced !== undefined;
    }
    expect(crashAt).toBeGreaterThan(25);
  });
});

describe('a boot snapshot', () => {
  test('is made by one node at a time, and anew if it is damaged', async () => {
    const rig = await openRig();
    const claim = (nodeId: string, damagedId?: string) =>
      rig.call(calls.claimBoot, { key, nodeId, damagedId });
    const settle = (nodeId: string, made: SharedBoot | null) =>
      rig.call(calls.settleBoot, { key, nodeId, boot: made });
    expect([await claim('one'), await claim('one')]).toEqual([null, null]);
    const second = claim('two');
    await settle('one', null);
    expect([await second, await rig.call(calls.findBoot, { key })]).toEqual([null, null]);
    const others = Promise.all([claim('one'), claim('three')]);
    await settle('three', null);
    await settle('two', boot('damaged'));
    expect(await others).toEqual([boot('damaged'), boot('damaged')]);

    expect(await claim('one', 'damaged')).toBeNull();
    const heir = claim('two', 'damaged');
    expect(await rig.redis.pexpire(`snapshot-store:claim:${key}`, 1, 'XX')).toBe(1);
    expect(await heir).toBeNull();
    await settle('two', boot('sound'));
    expect(await claim('one', 'damaged')).toEqual(boot('sound'));
  });
});

describe('an empty Redis', () => {
  test('is filled from the bucket alone, and meanwhile nothing is reported missing', async () => {
    const rig = await openRig();
    await register(rig, 'web');
    await rig.call(calls.settleBoot, { key, nodeId: 'node-1', boot: boot('made') });
    await rig.publish(portable('warm', named('warm')));
    for (const epoch of [2, 10, 1]) await rig.publish(portable(`p${epoch}`, pause(epoch)));
    await rig.call(calls.commit, portable('unstored', pause(11)).manifest);
    const view = () =>
      Promise.all([
        rig.operate('template.list', {}),
        rig.call(calls.resolve, { project: 'default', template: 'warm' }),
        rig.call(calls.findBoot, { key }),
        fetched(rig, 'p2'),
        rig.call(calls.storedSandboxes, {}),
      ]);
    const before = await view();
    expect(before[4]).toMatchObject({
      sandboxes: [{ sandbox: { id: 'sandbox' }, manifest: { id: 'p10' } }],
      next: null,
    });

    // It is lost again half way through the rebuild.
    const { reached, release } = holdAt(rig.replicas, /^before get boots/);
    await rig.redis.flushall();
    await reached;
    const during = view();
    await rig.redis.flushall();
    release();
    expect(await during).toEqual(before);
    expect(await rig.call(calls.missing, ['p1', 'unstored'])).toEqual(['unstored']);
  });

  test('waits for a store that is away, and passes over only the damaged objects', async () => {
    const rig = await openRig();
    for (const name of ['sound', 'altered', 'failing']) {
      await register(rig, name, fakeImage({ defaults: { env: { MODE: name } } }));
    }
    for (const id of ['one', 'two']) await rig.publish(portable(id, pause(1, id)));
    const [altered, failing] = [imageKey('default', 'altered'), imageKey('default', 'failing')];
    const text = String(await rig.store.get(altered));
    await rig.store.put(altered, Buffer.from(text.replace('MODE', 'MODF')));
    await rig.store.put('snapshots/one.json', randomBytes(100));
    for (const replica of rig.replicas) {
      replica.onStep = (step) => {
        if (step === `before get ${failing}`) throw new OffshootError('unavailable', 'HTTP 500');
      };
    }
    await s3().kill();
    await rig.redis.flushall();
    await fails(names(rig), 'unavailable').finally(() => s3().restart());

    expect(await waitFor(() => names(rig))).toEqual(['base', 'sound']);
    const unreadable = ['snapshots/one.json', altered, failing].sort();
    expect(await rig.status()).toMatchObject({ unreadable });
    const { sandboxes } = await rig.call(calls.storedSandboxes, {});
    expect(sandboxes.map(({ sandbox }) => sandbox.id)).toEqual(['two']);

    await rig.store.put(altered, Buffer.from(text));
    for (const replica of rig.replicas) replica.onStep = () => undefined;
    expect((await rig.collect()).unreadable).toEqual(['snapshots/one.json']);
    expect(await names(rig)).toEqual(['altered', 'base', 'failing', 'sound']);
  });

  test('lets the scheduler list its sandboxes a page at a time', async () => {
    const rig = await openRig();
    const ids = Array.from({ length: 51 }, (_, at) => `s${100 + at}`);
    await Promise.all(ids.map((id) => rig.publish(portable(id, pause(1, id), []))));
    const first = await rig.call(calls.storedSandboxes, {});
    const second = await rig.call(calls.storedSandboxes, { after: first.next ?? undefined });
    const listed = [...first.sandboxes, ...second.sandboxes].map(({ sandbox }) => sandbox.id);
    expect([listed, second.next]).toEqual([ids, null]);
    const { sandboxes } = await rig.call(calls.storedSandboxes, { only: 's120' });
    expect(sandboxes.map(({ sandbox }) => sandbox.id)).toEqual(['s120']);
  });
});
