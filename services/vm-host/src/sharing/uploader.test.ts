import { mkdirSync, readdirSync, writeFileSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { expect, onTestFinished, test } from 'vitest';
import { OffshootError } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { fakeManifest, scratchDir, waitFor } from '@offshoot/testing';
import { packed, sha256 } from '../storage/device-state';
import { Layers } from '../storage/layers';
import { Snapshots } from '../storage/snapshots';
import { Staging } from './staging';
import { Uploader } from './uploader';

const log = createLogger('test', 'fatal');
const deviceState = Buffer.from('devices');

/** A node with a fake compressor, and a fake snapshot-store whose calls `refuse` may fail. */
function setUp() {
  const dir = scratchDir(onTestFinished);
  for (const name of ['layers', 'snapshots']) mkdirSync(`${dir}/${name}`);
  const store = {
    calls: [] as string[],
    blobs: new Set<string>(),
    refuse: (() => undefined) as (call: string) => OffshootError | undefined,
  };
  const call: any = async ({ name }: any, request: any) => {
    const verb = name.replace('snapshot-store.', '');
    const refusal = store.refuse(verb);
    if (refusal) throw refusal;
    store.calls.push(verb);
    if (verb === 'upload') store.blobs.add(request.blob.digest);
    if (verb !== 'complete') return null;
    const digests = request.manifest.disk.map(({ digest }: any) => digest);
    return { missing: digests.filter((digest: string) => !store.blobs.has(digest)) };
  };
  async function start() {
    const layers = new Layers(`${dir}/layers`, { sync: async () => undefined }, log);
    const snapshots = new Snapshots(`${dir}/snapshots`, layers, log);
    if (await snapshots.load()) await layers.startCollecting();
    const staging = await Staging.open(`${dir}/staged`);
    const fakeExport = async ({ manifest }: any) => {
      const disk = [];
      for (const { id } of manifest.disk) {
        if (!layers.copies.of(id)) {
          await layers.copies.note(id, await staging.add((path) => writeFile(path, id)));
        }
        disk.push({ id, fileBytes: 1, ...layers.copies.of(id)! });
      }
      const staged = disk.filter(({ digest }) => staging.has(digest));
      return { snapshot: packed({ manifest: { ...manifest, disk }, deviceState }), staged };
    };
    const uploader = new Uploader({
      bus: { call },
      url: '',
      nodeDir: dir,
      layers,
      snapshots,
      staging,
      log,
      exporter: { export: fakeExport },
      drop: (id) => snapshots.drop(id),
    });
    onTestFinished(() => uploader.backlog.stop());
    const capture = async (id: string, ...names: string[]) => {
      for (const name of names) writeFileSync(`${dir}/layers/${name}.lsmt`, '');
      const disk = names.map((id) => ({ id, fileBytes: 1 }));
      const manifest = fakeManifest({ id, disk, deviceStateSha256: sha256(deviceState) });
      await snapshots.keep({ manifest, deviceState });
      uploader.add(id);
    };
    return { uploader, snapshots, layers, staging, capture };
  }
  return { dir, store, start };
}

const away = new OffshootError('unavailable', 'away');

test('layers go first and once each, and the manifest last, also across a crash', async () => {
  const { dir, store, start } = setUp();
  store.refuse = () => away;
  const first = await start();
  await first.capture('one', 'a');
  await expect(first.uploader.backlog.emptied(60_000, false)).rejects.toThrow('away');
  first.uploader.backlog.stop();

  store.refuse = () => undefined;
  const second = await start();
  await second.uploader.wait('one', 60_000);
  await second.capture('two', 'a', 'b');
  await second.uploader.backlog.emptied(60_000, true);
  expect(store.calls).toEqual(['upload', 'complete', 'upload', 'complete']);
  expect(readdirSync(`${dir}/staged`)).toEqual([]);

  const third = await start();
  expect([third.uploader.backlog.size, third.layers.blobs.within(0).length]).toEqual([0, 2]);
});

test('a layer that the store has lost is uploaded again', async () => {
  const { store, start } = setUp();
  const { uploader, capture } = await start();
  await capture('one', 'a');
  await uploader.wait('one', 60_000);
  store.blobs.clear();
  await capture('two', 'a');
  await uploader.wait('two', 60_000);
  expect(store.blobs.size).toBe(1);
});

test('a damaged staged layer is made anew', async () => {
  const { dir, store, start } = setUp();
  const { uploader, capture } = await start();
  store.refuse = () => {
    store.refuse = () => undefined;
    writeFileSync(`${dir}/staged/${readdirSync(`${dir}/staged`)[0]}`, 'z');
    return new OffshootError('corrupt', 'the digest is wrong');
  };
  await capture('one', 'a');
  await uploader.wait('one', 60_000);
  expect([...store.blobs]).toEqual([`sha256:${sha256('a')}`]);
});

test('a snapshot that the catalogue lacks is entered, and one that it discarded is dropped', async () => {
  const { store, start } = setUp();
  const { uploader, snapshots, capture } = await start();
  store.refuse = (call) =>
    call === 'complete' && !store.calls.includes('commit')
      ? new OffshootError('wrong_state', 'never committed')
      : undefined;
  await capture('one', 'a');
  await uploader.wait('one', 60_000);
  expect(store.calls).toEqual(['upload', 'commit', 'complete']);

  store.refuse = (call) => (call === 'complete' ? new OffshootError('not_found', '') : undefined);
  await capture('two', 'a');
  await waitFor(() => !snapshots.find('two'));
  await expect(uploader.wait('two', 60_000)).rejects.toMatchObject({ code: 'not_found' });
});
