import { pathToFileURL } from 'node:url';
import { expect, onTestFinished, test, vi } from 'vitest';
import { openObjectStore } from '@offshoot/object-store';
import { fakeManifest, fakeSandbox, scratchDir } from '@offshoot/testing';
import { Catalogue } from './catalogue';
import { collect, superseded } from './retention';

const of = { sandboxId: 'sandbox', epoch: 1 };
const named = (id: string, project = 'a', nodeId = 'node-1') =>
  fakeManifest({ id, nodeId, origin: { kind: 'named', ...of, project, name: 'warm' } });

function setUp() {
  const store = openObjectStore(pathToFileURL(scratchDir(onTestFinished)).href);
  const log = { error: vi.fn() };
  return { store, log, open: () => Catalogue.open(store, log) };
}

test('a name goes to one snapshot of a project, and is free again once discarded', async () => {
  const { open } = setUp();
  const catalogue = await open();
  const race = await Promise.allSettled(
    [named('one'), named('two'), named('one')].map((each) => catalogue.commit(each)),
  );
  expect(race.map(({ status }) => status)).toEqual(['fulfilled', 'rejected', 'fulfilled']);
  await catalogue.commit(named('theirs', 'b'));
  expect(catalogue.findNamed('b', 'one')).toBeUndefined();
  await catalogue.discard('one');
  await catalogue.commit(named('again'));

  for (const view of [catalogue, await open()]) {
    expect(['a', 'b'].map((project) => view.findNamed(project, 'warm')?.id)).toEqual([
      'again',
      'theirs',
    ]);
    expect(view.named('a').map(({ id }) => id)).toEqual(['again']);
    expect([view.findNamed('a', 'one'), view.discarded()]).toEqual([undefined, [named('one')]]);
  }
});

test('a deletion is remembered for a day, across a restart', async () => {
  const { open, store } = setUp();
  const first = await open();
  await first.commit(named('one'));
  await first.discard('one', 'operation');
  const catalogue = await open();
  await catalogue.collected('one');
  await catalogue.forgetOldDeletions(new Date());
  expect([catalogue.deletedBy('operation'), catalogue.discarded()]).toEqual([named('one'), []]);
  await catalogue.forgetOldDeletions(new Date(Date.now() + 25 * 3600_000));
  expect([catalogue.deletedBy('operation'), await store.list('catalogue')]).toEqual([
    undefined,
    [],
  ]);
});

test('an entry that cannot be read costs only itself', async () => {
  const { store, log, open } = setUp();
  await (await open()).commit(named('one'));
  await store.put('catalogue/bad.json', Buffer.from('{"version":1,'));
  expect((await open()).findNamed('a', 'warm')?.id).toBe('one');
  expect(log.error).toHaveBeenCalledOnce();
});

test('a discarded snapshot stays listed until its node has dropped it', async () => {
  const catalogue = await setUp().open();
  for (const manifest of [named('away', 'a', 'node-1'), named('here', 'b', 'node-2')]) {
    await catalogue.commit(manifest);
    await catalogue.discard(manifest.id);
  }
  const fakeBus: any = {
    call: async (_call: unknown, _request: unknown, node: string) =>
      node === 'node-2' || Promise.reject(new Error()),
  };
  await expect(collect(catalogue, fakeBus)).rejects.toThrow('snapshots remain on node-1');
  expect(catalogue.discarded().map(({ id }) => id)).toEqual(['away']);
});

test('an event never discards the last good snapshot, even when it comes late', () => {
  const pauses = [1, 2, 3].map((epoch) =>
    fakeManifest({ id: `s${epoch}`, origin: { kind: 'pause', project: 'a', ...of, epoch } }),
  );
  const after = (type: any, epoch: number, snapshotId: string) =>
    superseded(
      { version: 1, type, run: null, sandbox: fakeSandbox({ epoch, snapshotId }) },
      pauses,
    ).map(({ id }) => id);
  expect(after('paused', 2, 's2')).toEqual(['s1']);
  expect(after('paused', 1, 's1')).toEqual([]);
  expect([after('running', 4, 's3'), after('lost', 4, 's3')]).toEqual([[], []]);
  expect(after('deleted', 4, 's3')).toEqual(['s1', 's2', 's3']);
});
