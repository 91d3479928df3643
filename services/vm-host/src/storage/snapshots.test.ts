import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { expect, onTestFinished, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { fakeManifest, scratchDir } from '@offshoot/testing';
import { Layers } from './layers';
import { sha256 } from './device-state';
import { Snapshots } from './snapshots';

const deviceState = Buffer.from('devices');
const snapshot = (id: string, ...layers: string[]) => ({
  deviceState,
  manifest: fakeManifest({
    id,
    deviceStateSha256: sha256(deviceState),
    disk: layers.map((id) => ({ id, fileBytes: 1 })),
  }),
});

/** A node's folder with layers a, b and c, and snapshots of a+b and of a+c. */
async function setUp() {
  const dir = scratchDir(onTestFinished);
  for (const name of ['layers', 'snapshots']) mkdirSync(`${dir}/${name}`);
  const fakeBlockd = { sync: vi.fn(async () => undefined) };
  async function start() {
    const log = createLogger('test', 'fatal');
    const layers = new Layers(`${dir}/layers`, fakeBlockd, log);
    const snapshots = new Snapshots(`${dir}/snapshots`, layers, log);
    if (await snapshots.load()) await layers.startCollecting();
    const onDisk = () =>
      layers.deleted().then(() =>
        readdirSync(`${dir}/layers`)
          .map((name) => name[0])
          .join(''),
      );
    return { snapshots, onDisk };
  }
  const node = await start();
  for (const id of 'abc') writeFileSync(`${dir}/layers/${id}.lsmt`, '');
  await node.snapshots.keep(snapshot('one', 'a', 'b'));
  await node.snapshots.keep(snapshot('two', 'a', 'c'));
  return { dir, fakeBlockd, start, ...node };
}

test('a layer is synced once, and deleted when its last holder lets go', async () => {
  const { fakeBlockd, snapshots, onDisk } = await setUp();
  expect(fakeBlockd.sync.mock.calls.flat(2)).toHaveLength(3);
  await snapshots.use('one', async () => {
    await Promise.all([snapshots.drop('one'), snapshots.drop('one')]);
    expect(await onDisk()).toBe('abc');
  });
  expect(await onDisk()).toBe('ac');
  await expect(snapshots.use('one', () => 0)).rejects.toMatchObject({ code: 'not_found' });
});

test('a restart keeps what snapshots hold, and clears what a crash left', async () => {
  const { dir, start } = await setUp();
  for (const name of ['layers/x.lsmt', 'layers/x.lsmt.journal', 'snapshots/y.json.1.partial'])
    writeFileSync(`${dir}/${name}`, '');
  const { snapshots, onDisk } = await start();
  expect([await onDisk(), readdirSync(`${dir}/snapshots`)]).toEqual([
    'abc',
    ['one.json', 'two.json'],
  ]);
  expect(await snapshots.use('two', (found) => found)).toEqual(snapshot('two', 'a', 'c'));
});

test('while a snapshot cannot be read, no layer is deleted', async () => {
  const { dir, start } = await setUp();
  writeFileSync(`${dir}/snapshots/one.json`, '{"version":2}');
  const { snapshots, onDisk } = await start();
  await snapshots.drop('two');
  expect(await onDisk()).toBe('abc');
});

test('damaged device state is an error', async () => {
  const { dir, start } = await setUp();
  const path = `${dir}/snapshots/one.json`;
  writeFileSync(path, readFileSync(path, 'utf8').replace(btoa('devices'), btoa('dEvices')));
  await expect((await start()).snapshots.use('one', () => 0)).rejects.toMatchObject({
    code: 'corrupt',
  });
});
