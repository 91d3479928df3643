import { randomBytes } from 'node:crypto';
import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { readImageDir } from '@offshoot/assets';
import { randomId } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { Rig, TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, expect, test, vi } from 'vitest';
import { explain } from '../failures';
import { VmPool } from '../pool/vm-pool';
import { BlobFaults } from '../storage/blob-faults';
import { Layers } from '../storage/layers';
import { MemoryExports } from '../storage/memory-exports';
import { Snapshots } from '../storage/snapshots';
import { capture } from './capture';
import type { Host } from './host';
import { newIdentity } from './identity';
import { Machine } from './machine';
import { startMachine } from './start';

// Real guests and a real blockd, with one step at a time made to fail.
const shape = { vcpus: 1, memoryMib: 256 };
const injected = new Error('injected');
let rig: Rig;
let host: Host;
let snapshots: Snapshots;
let template: string;

async function save(machine: Machine, final: boolean) {
  const id = randomId();
  const origin = { kind: 'pause', project: 'p', sandboxId: 's', epoch: 1 } as const;
  await capture(machine, { id, origin, final, keep: (snapshot) => snapshots.keep(snapshot) });
  return id;
}

const restore = (id: string) =>
  snapshots.use(id, ({ manifest, deviceState }) =>
    startMachine(host, { ...manifest, parentId: id, fromTemplate: false }, (vm, served) =>
      vm.restore({ shape, deviceState, ...served }),
    ),
  );

async function held() {
  await host.layers.deleted();
  const list = (name: string) => readdirSync(join(rig.dir, name));
  return {
    exports: (await rig.blockd.stats()).exports.length,
    jails: list('jails'),
    layers: list('layers'),
    snapshots: list('snapshots'),
  };
}

let atRest: object;
beforeAll(async () => {
  rig = await Rig.start();
  const { assets, blockd, driver } = rig;
  const log = createLogger('test', 'fatal');
  for (const name of ['layers', 'snapshots']) mkdirSync(join(rig.dir, name));
  const layers = new Layers(join(rig.dir, 'layers'), blockd, log);
  await layers.startCollecting();
  const image = readImageDir(assets.baseImage.dir);
  const base = layers.reserve();
  const file = join(assets.baseImage.dir, image.layers[0]!.file);
  const { fileBytes } = await blockd.compact({
    layers: [file],
    out: layers.pathOf(base),
    bottom: true,
  });
  snapshots = new Snapshots(join(rig.dir, 'snapshots'), layers, log);
  const storage = { layers, blockd, log };
  const pool = new VmPool(driver, 0, shape, log);
  host = {
    ...storage,
    pool,
    assets,
    uplink: { offline: 'this is a test' },
    memoryExports: new MemoryExports(storage),
    blobFaults: new BlobFaults(),
    nodeId: 'n',
    vmm: driver.identity,
    timeoutScale: TIMEOUT_SCALE,
    pledge: () => () => undefined,
  };

  const defaults = { env: {} };
  const spec = {
    shape,
    defaults,
    diskBytes: image.sizeBytes,
    disk: [{ ...base, fileBytes }],
    memory: [],
    kernel: '',
  };
  const files = { kernelPath: assets.kernel.path, initramfsPath: assets.initramfs.path };
  const booted = await startMachine(
    host,
    { ...spec, parentId: null, fromTemplate: false },
    (vm, served) => vm.boot({ shape, ...files, ...served }),
    { identity: newIdentity('template', defaults) },
  );
  template = await save(booted, true);
  await booted.destroy();
  atRest = await held();
});
afterEach(async () => {
  vi.restoreAllMocks();
  expect(await held()).toEqual(atRest);
});
afterAll(async () => {
  await host?.pool.close();
  await rig?.stop();
});

/** Fails the next call, either without making it or after it has had its effect. */
function failOnce(target: any, method: string, when: 'before' | 'after') {
  const real = target[method].bind(target);
  vi.spyOn(target, method).mockImplementationOnce(async (...args) => {
    if (when === 'after') await real(...args);
    throw injected;
  });
}

const steps: [string, (machine: Machine) => void][] = [
  ['the early flush', () => failOnce(rig.blockd, 'flush', 'before')],
  ['freezing programs', ({ guest }) => failOnce(guest, 'call', 'after')],
  ['stopping the VM', ({ vm }) => failOnce(vm, 'freeze', 'before')],
  ['saving the VM', ({ vm }) => failOnce(vm, 'freeze', 'after')],
  ['sealing the disk', () => failOnce(rig.blockd, 'seal', 'before')],
  [
    'writing memory',
    () =>
      failOnce(rig.blockd, host.vmm.name === 'qemu' ? 'captureProcess' : 'captureFile', 'after'),
  ],
  ['finishing the disk', () => failOnce(rig.blockd, 'finish', 'before')],
  ['syncing layers', () => failOnce(rig.blockd, 'sync', 'after')],
  ['storing the manifest', () => failOnce(snapshots, 'keep', 'before')],
];

test.each([
  ['a pause', true],
  ['a fork', false],
])(
  'after %s fails at each step in turn, the guest runs and the next capture is whole',
  async (_name, final) => {
    const machine = await restore(template);
    const written = new Map<string, Buffer>();
    for (const [n, [step, inject]] of steps.entries()) {
      for (const path of [`/dev/shm/${n}`, `/${n}`]) {
        written.set(path, randomBytes(50_000));
        await machine.guest.call('file.write', { path }, { payload: written.get(path) });
      }
      await machine.guest.call('sync', {});
      inject(machine);
      await expect(save(machine, final), step).rejects.toBe(injected);
      const command = {
        id: randomId(),
        argv: ['true'],
        stdin: 'closed',
        waitMs: 60_000 * TIMEOUT_SCALE,
      } as const;
      expect((await machine.guest.call('command.start', command)).exit?.exitCode, step).toBe(0);
    }
    const id = await save(machine, final);
    await machine.destroy();
    expect(snapshots.find(id)!.memory).toHaveLength(2);

    const clone = await restore(id);
    await clone.guest.call(
      'file.write',
      { path: '/proc/sys/vm/drop_caches' },
      { payload: Buffer.from('3') },
    );
    for (const [path, content] of written) {
      const { payload } = await clone.guest.call('file.read', { path, offset: 0, length: 60_000 });
      expect(payload.equals(content), path).toBe(true);
    }
    await clone.destroy();
    await snapshots.drop(id);
  },
);

test('a guest that does not go on after its capture leaves no snapshot', async () => {
  const machine = await restore(template);
  failOnce(machine.vm, 'resume', 'before');
  await expect(save(machine, false)).rejects.toMatchObject({ code: 'sandbox_lost' });
  expect((await machine.vm.exited).cause).toContain('VMM');
});

test('what the first guest touched is read ahead for a later snapshot of its family', async () => {
  const first = await restore(template);
  const id = await save(first, true);
  await first.destroy();
  const lease = await host.memoryExports.acquire(snapshots.find(id)!, false);
  const readMib = async () =>
    (await rig.blockd.stats(lease.served.id)).exports[0]!.readBytes / 2 ** 20;
  await waitFor(async () => expect(await readMib()).toBeGreaterThan(4));
  await lease.release();
  await snapshots.drop(id);
});

test('a restore that fails at any step leaves nothing', async () => {
  for (const inject of [
    () => failOnce(rig.blockd, 'openMemory', 'before'),
    () => failOnce(rig.blockd, 'openDisk', 'before'),
    () => failOnce(rig.driver, 'spawn', 'before'),
    () => vi.spyOn(Machine.prototype, 'hello').mockRejectedValueOnce(injected),
  ]) {
    inject();
    await expect(restore(template)).rejects.toBe(injected);
    expect(await held()).toEqual(atRest);
  }
});

test('a restore whose VMM is killed may be tried again', async () => {
  const take = host.pool.take.bind(host.pool);
  vi.spyOn(host.pool, 'take').mockImplementationOnce(async (...request) => {
    const vm = await take(...request);
    process.kill(vm.pid, 'SIGKILL');
    return vm;
  });
  const error = await restore(template).catch((cause) => explain('the start', cause, rig.dir));
  expect(error).toMatchObject({ code: 'unavailable', message: expect.stringContaining('the VMM') });
});

test('a deep stack is compacted under a running guest, which notices nothing', async () => {
  const machine = await restore(template);
  let id = '';
  for (let n = 0; n < 36; n++) {
    await machine.guest.call(
      'file.write',
      { path: '/log', append: true },
      { payload: Buffer.from(`${n} `) },
    );
    await machine.guest.call('sync', {});
    await snapshots.drop(id);
    id = await save(machine, false);
  }
  const { disk, memory } = snapshots.find(id)!;
  expect(Math.max(disk.length, memory.length)).toBeLessThanOrEqual(32);
  for (const each of [machine, await restore(id)]) {
    await each.guest.call(
      'file.write',
      { path: '/proc/sys/vm/drop_caches' },
      { payload: Buffer.from('3') },
    );
    const { payload } = await each.guest.call('file.read', {
      path: '/log',
      offset: 0,
      length: 1000,
    });
    expect(String(payload)).toBe(Array.from({ length: 36 }, (_, n) => `${n} `).join(''));
    await each.destroy();
  }
  await snapshots.drop(id);
});
