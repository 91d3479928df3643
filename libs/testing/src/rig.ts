import { randomBytes, randomUUID } from 'node:crypto';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { loadAssets, readImageDir, type Assets } from '@offshoot/assets';
import { Blockd, type BlockExport } from '@offshoot/block-client';
import { GuestClient, type Identity } from '@offshoot/guest-client';
import {
  createDriver,
  probeMachine,
  reclaimVms,
  select,
  type MachineShape,
  type Preference,
  type Purpose,
  type Vm,
  type VmmDriver,
  type VmRecord,
} from '@offshoot/vmm';
import { TIMEOUT_SCALE } from './wait';

const deadlineMs = 120_000 * TIMEOUT_SCALE;

/** A snapshot, as layer paths. */
export interface SavedGuest {
  shape: MachineShape;
  diskBytes: number;
  disk: string[];
  memory: string[];
  deviceState: Buffer;
}

type Layers = Omit<SavedGuest, 'deviceState'>;

/** What a guest's owner must pass on for another to adopt it. */
export interface GuestRecord {
  vm: VmRecord;
  diskId: string;
  layers: Layers;
}

/** A real guest with no services around it. */
export class Guest {
  readonly agent: GuestClient;

  constructor(
    private readonly rig: Rig,
    readonly vm: Vm,
    readonly served: { disk: BlockExport; memory: BlockExport },
    private layers: Layers,
  ) {
    this.agent = new GuestClient(() => vm.connect());
    void vm.exited.then(({ cause }) => this.agent.close(cause));
  }

  get record(): GuestRecord {
    const { vm, served, layers } = this;
    const { shape } = layers;
    return {
      vm: { id: vm.id, pid: vm.pid, shape, memory: served.memory },
      diskId: served.disk.id,
      layers,
    };
  }

  /** With no argument, gives the guest a new identity whose commands run as root. */
  async hello(identity: Partial<Identity> | null = {}): Promise<void> {
    const id = randomBytes(8).toString('hex');
    const [machineId, entropyHex] = [id + id, randomBytes(32).toString('hex')];
    const fresh = { sandboxId: id, hostname: id, machineId, entropyHex, env: {} };
    const params = identity ? { identity: { ...fresh, ...identity } } : {};
    await this.agent.call('hello', params, { deadlineMs });
  }

  /** Runs shell text, and returns its output, trimmed. Anything but exit code 0 throws. */
  async sh(script: string): Promise<string> {
    const command = { id: randomUUID(), script, stdin: 'closed', maxBytes: 65_536 } as const;
    const reply = await this.agent.call('command.start', { ...command, waitMs: deadlineMs });
    const output = reply.payload.toString().trim();
    if (reply.exit?.exitCode === 0) return output;
    throw new Error(`${script} ended with ${JSON.stringify(reply.exit)}: ${output}`);
  }

  /**
   * Captures the guest, which goes on. With `commit: false` the memory layer is abandoned, as after
   * a failure. `out` is where that layer goes.
   */
  async capture({ commit = true, out = this.rig.newLayer() } = {}): Promise<SavedGuest> {
    const { rig, vm, agent } = this;
    agent.suspend();
    await agent.call('freeze', {}, { deadlineMs });
    let frozen, sealed;
    try {
      frozen = await vm.freeze({ base: this.layers.memory, out });
      ({ sealed } = await rig.blockd.seal(this.served.disk.id, rig.newLayer()));
    } finally {
      await vm.resume();
      await this.hello(null);
      agent.resume();
    }
    if (sealed !== null) {
      await rig.blockd.finish(sealed);
      this.layers = { ...this.layers, disk: [...this.layers.disk, sealed] };
    }
    await frozen.finishMemory();
    const saved = { ...this.layers, memory: [...this.layers.memory, out] };
    if (commit) {
      this.layers = saved;
      await frozen.commit();
    }
    return { ...saved, deviceState: frozen.deviceState };
  }

  async end(): Promise<void> {
    this.agent.close('the test has ended the guest');
    await this.vm.destroy();
    await this.rig.blockd.close(this.served.disk.id);
  }
}

/** blockd and a VMM driver in a temporary folder, picked as vm-host would pick them. */
export class Rig {
  private readonly guests: Guest[] = [];
  private readonly memoryExports = new Map<string, Promise<BlockExport>>();

  private constructor(
    readonly dir: string,
    readonly assets: Assets,
    readonly blockd: Blockd,
    readonly driver: VmmDriver,
  ) {}

  /**
   * `OFFSHOOT_VMM` and `OFFSHOOT_FRONT_END` choose, as they do for a node. With `shared`, the rig is
   * in that folder, and its blockd outlives this process or is taken over from another.
   */
  static async start(shared?: { dir: string; blockd: 'startLingering' | 'adopt' }): Promise<Rig> {
    const assets = loadAssets();
    const { OFFSHOOT_VMM: vmm = 'auto', OFFSHOOT_FRONT_END: frontEnd = 'auto' } = process.env;
    const selection = select(await probeMachine(assets), { vmm, frontEnd } as Preference);
    const runDir = shared?.dir ?? (await mkdtemp(join(tmpdir(), 'offshoot-rig-')));
    const patience = { lingerMs: deadlineMs, silenceMs: deadlineMs };
    const daemon = { binary: assets.blockd, runDir, ...selection, ...patience };
    const blockd = await Blockd[shared?.blockd ?? 'start'](daemon);
    const options = { assets, runDir, blockd, timeoutScale: TIMEOUT_SCALE };
    return new Rig(runDir, assets, blockd, await createDriver(selection, options));
  }

  newLayer(): string {
    return join(this.dir, `${randomUUID()}.lsmt`);
  }

  /** Boots the base image, or the given disk, and waits for the agent. */
  async boot(options: Partial<Pick<Layers, 'shape' | 'disk' | 'diskBytes'>> = {}): Promise<Guest> {
    const { kernel, initramfs, baseImage } = this.assets;
    const { layers, sizeBytes } = readImageDir(baseImage.dir);
    const { shape = { vcpus: 1, memoryMib: 512 }, diskBytes = sizeBytes } = options;
    const disk = options.disk ?? layers.map(({ file }) => join(baseImage.dir, file));
    const guest = await this.prepare({ shape, diskBytes, disk, memory: [] }, 'boot');
    const files = { kernelPath: kernel.path, initramfsPath: initramfs.path };
    await guest.vm.boot({ shape, ...files, ...guest.served });
    await guest.hello();
    return guest;
  }

  /** Clones of one snapshot share one memory export. */
  async restore(saved: SavedGuest): Promise<Guest> {
    const guest = await this.prepare(saved, 'restore');
    await guest.vm.restore({ ...saved, ...guest.served });
    await guest.hello();
    return guest;
  }

  /** Takes over a guest whose owner has died. Its VMM is neither thawed nor resumed. */
  async adopt(record: GuestRecord): Promise<Guest> {
    const vm = await this.driver.adopt(record.vm);
    const disk = (await this.blockd.list()).find(({ id }) => id === record.diskId);
    if (!disk) throw new Error(`blockd has no export ${record.diskId}`);
    const unfinished = disk.stack.tops.slice(0, -1);
    for (const top of unfinished) await this.blockd.finish(top);
    const layers = { ...record.layers, disk: [...disk.stack.layers, ...unfinished] };
    const guest = new Guest(this, vm, { disk, memory: record.vm.memory }, layers);
    this.guests.push(guest);
    return guest;
  }

  async endGuests(): Promise<void> {
    await Promise.all(this.guests.splice(0).map((guest) => guest.end()));
  }

  async stop(): Promise<void> {
    await this.endGuests();
    await reclaimVms(this.dir);
    await this.blockd.stop();
    await rm(this.dir, { recursive: true, force: true });
  }

  private async prepare(layers: Layers, purpose: Purpose): Promise<Guest> {
    const { shape, diskBytes } = layers;
    const key = [shape.memoryMib, ...layers.memory].join();
    const memory =
      this.memoryExports.get(key) ??
      this.blockd.openMemory({ layers: layers.memory, sizeBytes: shape.memoryMib * 2 ** 20 });
    this.memoryExports.set(key, memory);
    const disk = { layers: layers.disk, top: this.newLayer(), sizeBytes: diskBytes };
    const served = { memory: await memory, disk: await this.blockd.openDisk(disk) };
    const guest = new Guest(this, await this.driver.spawn(shape, purpose), served, layers);
    this.guests.push(guest);
    return guest;
  }
}

/** One booted guest. `rig.stop()` clears up. */
export async function bootGuest(options?: Parameters<Rig['boot']>[0]) {
  const rig = await Rig.start();
  try {
    return { rig, guest: await rig.boot(options) };
  } catch (error) {
    await rig.stop();
    throw error;
  }
}
