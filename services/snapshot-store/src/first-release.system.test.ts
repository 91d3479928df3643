import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { blobKey, snapshotStoreCalls as calls } from '@offshoot/contracts';
import { waitFor } from '@offshoot/testing';
import { portable, useServers } from './test-rig';

/**
 * The records in the store of a stack at commit 0031d1a, after a create, two named snapshots of which
 * one was deleted, a tag and a pause. The boot's device state and its lists of ranges are cut short.
 */
const text = readFileSync(new URL('first-release.json', import.meta.url), 'utf8');
const objects = Object.entries<any>(JSON.parse(text));
const under = (folder: string) => objects.filter(([key]) => key.startsWith(folder));
const [warm, gone, paused] = under('catalogue').map(([, entry]) => entry.manifest);
const [[, tag], [bootObject, boot]] = [under('templates')[0]!, under('boots')[0]!];

const { openRig } = useServers();

test('what the first release stored opens whole, and keeps its blobs', async () => {
  const rig = await openRig(0);
  const blobs = [...new Set(text.match(/sha256:\w{64}/g))].map(blobKey).sort();
  for (const key of blobs) await rig.store.put(key, Buffer.from('blob'));
  for (const [key, record] of objects)
    await rig.store.put(key, Buffer.from(JSON.stringify(record)));
  await rig.addReplica();
  expect(await rig.collectFully()).toMatchObject({
    snapshots: { stored: 0, pending: 2 },
    images: 1,
    boots: 1,
    blocked: [],
    unreadable: [],
  });
  expect(await rig.store.list('blobs/sha256')).toEqual(blobs);

  const resolve = (template: string) => rig.call(calls.resolve, { project: 'default', template });
  expect(await resolve('warm')).toEqual({ snapshot: warm, stored: false });
  expect(await resolve('mine:v1')).toEqual({ image: tag.image, sizes: {} });
  expect(await resolve(tag.id)).toEqual({ image: tag.image, sizes: {} });
  await expect(resolve('gone')).rejects.toMatchObject({ code: 'not_found' });
  expect(await rig.call(calls.findBoot, { key: /\w{64}/.exec(bootObject)![0] })).toEqual(boot);
  await waitFor(() => expect([...rig.nodes['node-1'].dropped]).toEqual([gone.id]));

  // Once its node has uploaded a snapshot, the new object takes the old entry's place.
  for (const { id, origin } of [warm, paused]) await rig.publish(portable(id, origin));
  expect((await rig.collect()).snapshots).toEqual({ stored: 2, pending: 0 });
  await waitFor(async () => expect(await rig.store.list('catalogue')).toEqual([]));
  expect(await resolve('warm')).toMatchObject({ snapshot: { id: warm.id }, stored: true });
});
