import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test } from 'vitest';
import { openObjectStore } from '@offshoot/object-store';
import { fakeManifest, scratchDir } from '@offshoot/testing';
import { Boots } from './boots';

const key = 'a'.repeat(64);
const [one, two, three] = ['one', 'two', 'three'].map((nodeId) => ({ key, nodeId })) as any[];
const boot = (id: string) =>
  ({ version: 1, manifest: fakeManifest({ id }), deviceState: '', startup: null }) as const;

function open(claimMs = 3600_000) {
  const store = openObjectStore(pathToFileURL(scratchDir(onTestFinished)).href);
  return {
    boots: new Boots(store, console, claimMs),
    restarted: new Boots(store, console, claimMs),
  };
}

test('one node boots, and the others get its snapshot', async () => {
  const { boots, restarted } = open();
  const claims = [one, two, three].map((claimant) => boots.claim(claimant));
  expect(await claims[0]).toBeNull();
  expect(await boots.claim(one)).toBeNull();
  await boots.settle(two, null);
  await boots.settle(one, boot('made'));
  expect(await Promise.all(claims.slice(1))).toEqual([boot('made'), boot('made')]);
  expect(await restarted.claim(two)).toEqual(boot('made'));
});

test('a claim that is given up or not renewed passes to the next node', async () => {
  const { boots } = open();
  await boots.claim(one);
  const waiting = boots.claim(two);
  await boots.settle(one, null);
  expect(await waiting).toBeNull();

  const brief = open(10).boots;
  await brief.claim(one);
  expect(await brief.claim(two)).toBeNull();
});

test('a damaged snapshot is made anew once', async () => {
  const { boots } = open();
  await boots.settle(one, boot('damaged'));
  expect(await boots.claim(one, 'damaged')).toBeNull();
  const waiting = boots.claim(two, 'damaged');
  await boots.settle(one, boot('sound'));
  expect(await waiting).toEqual(boot('sound'));
});
