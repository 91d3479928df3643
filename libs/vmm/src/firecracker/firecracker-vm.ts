import { createReadStream } from 'node:fs';
import { addAbortSignal, type Duplex } from 'node:stream';
import type { Blockd, BlockExport } from '@offshoot/block-client';
import * as z from 'zod';
import type {
  BootSpec,
  DriveLimits,
  FrozenState,
  MemoryCaptureSpec,
  RestoreSpec,
  Served,
  Vm,
} from '../driver';
import { JailedVm, MAX_DEVICE_STATE_BYTES } from '../jailed-vm';
import { poll } from '../vm-watch';
import type { FirecrackerProcess } from './launch';
import { AGENT_PORT, FILES, machineResources, SPARES } from './machine';
import { requestPort } from './vsock';

const COPY_CHUNK_BYTES = 4 << 20;

const instanceInfo = z.object({ state: z.string() });

/**
 * A jailed Firecracker. Each snapshot resets its record of dirty pages, so the diff file carries
 * that record instead: snapshots merge into it, and only a commit removes it. It therefore always
 * holds at least the pages that changed since the last committed capture.
 */
export class FirecrackerVm extends JailedVm implements Vm {
  private hasGuest: boolean;
  private isBuilt = false;
  /** Undefined after an adoption, until Firecracker has been asked. */
  private stopped: boolean | undefined;
  /** A snapshot failed, perhaps after clearing dirty bits, so the next must write every page. */
  private dirtyPagesLost = false;
  private latestCapture = 0;
  private readonly channels = new Set<Duplex>();
  /** Readers and removers of the diff file, which the next snapshot must wait for. */
  private diffInUse: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly process: FirecrackerProcess,
    private readonly blockd: Blockd,
    origin: 'spawned' | 'adopted' = 'spawned',
  ) {
    super(process.pid, process.jail, process.root);
    this.hasGuest = origin === 'adopted';
    this.stopped = origin === 'adopted' ? undefined : false;
  }

  /** Firecracker tracks anonymous memory itself, so a new guest maps no export. */
  async boot({ kernelPath, initramfsPath, disk }: BootSpec): Promise<void> {
    const { root, api, shape } = this.process;
    const source = (path: string) => createReadStream(path, { highWaterMark: COPY_CHUNK_BYTES });
    await this.step('boot', async () => {
      await root.create(FILES.kernel, source(kernelPath));
      await root.create(FILES.initramfs, source(initramfsPath));
      await this.attach(disk, FILES.disk);
      for (const [path, body] of machineResources(shape)) await api.call('PUT', path, body);
      await api.call('PUT', '/actions', { action_type: 'InstanceStart' });
      await Promise.all([root.remove(FILES.kernel), root.remove(FILES.initramfs)]);
    });
    this.hasGuest = true;
  }

  async build({ disk, memory }: Served): Promise<void> {
    this.isBuilt = true;
    await this.step('attaching the exports', () =>
      Promise.all([this.attach(disk, FILES.disk), this.attach(memory, FILES.memory)]),
    );
  }

  async restore({ disk, memory, deviceState, spares = [] }: RestoreSpec): Promise<void> {
    const { root, api } = this.process;
    await this.step('restore', async () => {
      await Promise.all([
        root.create(FILES.loadedState, deviceState),
        this.isBuilt || this.build({ disk, memory }),
        ...spares.map((served, drive) => this.attach(served, `${FILES.inserted}${drive}`)),
      ]);
      await api.call('PUT', '/snapshot/load', {
        snapshot_path: `/${FILES.loadedState}`,
        mem_backend: { backend_type: 'File', backend_path: `/${FILES.memory}` },
        // A snapshot does not remember this.
        track_dirty_pages: true,
        resume_vm: true,
      });
    });
    this.hasGuest = true;
  }

  insert(drive: number, served: BlockExport): Promise<void> {
    const name = `${FILES.inserted}${drive}`;
    return this.step('inserting a drive', async () => {
      await this.attach(served, name);
      await this.patchDrive(SPARES[drive], { path_on_host: `/${name}` });
    });
  }

  limitDrives({ bytesPerSecond, operationsPerSecond }: DriveLimits, spares: number): Promise<void> {
    // A bucket of size 0 is none.
    const bucket = (rate: number | null) => ({
      size: Math.ceil((rate ?? 0) / 10),
      refill_time: 100,
    });
    const limiter = { bandwidth: bucket(bytesPerSecond), ops: bucket(operationsPerSecond) };
    return this.step('limiting the drives', async () => {
      for (const id of ['root', ...SPARES.slice(0, spares)]) {
        await this.patchDrive(id, { rate_limiter: limiter });
      }
    });
  }

  /** Waits for the agent to listen, which takes a booting guest a while. */
  async connect(): Promise<Duplex> {
    const { root, watch } = this.process;
    this.requireGuest();
    return poll(watch, 'connecting to the guest', async (over) => {
      const socket = await this.step('connecting to the guest', () => root.connect(FILES.vsock));
      this.channels.add(socket.once('close', () => this.channels.delete(socket)));
      let accepted = false;
      try {
        accepted = await requestPort(addAbortSignal(over, socket), AGENT_PORT);
        return accepted && socket;
      } finally {
        if (!accepted) socket.destroy();
      }
    });
  }

  async freeze({ base, out }: MemoryCaptureSpec): Promise<FrozenState> {
    const { root, api, shape } = this.process;
    this.requireGuest();
    const capture = ++this.latestCapture;
    await this.diffInUse;

    this.stopped = true;
    const wereLost = this.dirtyPagesLost;
    // Never one without the other: v1.16.1 hangs vsock after a pause that took no snapshot.
    await this.step('saving the guest', async () => {
      await api.call('PATCH', '/vm', { state: 'Paused' });
      this.dirtyPagesLost = true;
      await this.snapshot(wereLost ? 'Full' : 'Diff');
    });
    this.dirtyPagesLost = false;
    if (wereLost) await root.remove(FILES.dirtyPagesLost);

    const sizeBytes = shape.memoryMib * 2 ** 20;
    return {
      deviceState: await root.read(FILES.savedState, MAX_DEVICE_STATE_BYTES),
      finishMemory: async () => {
        if (capture !== this.latestCapture) throw new Error('a later capture replaced this one');
        await this.useDiff(() =>
          root.withPath(FILES.diff, (path) =>
            this.blockd.captureFile({ path, sizeBytes, base, out }),
          ),
        );
      },
      commit: async () => {
        if (capture !== this.latestCapture) return;
        // A diff that stays costs only time: pages equal to the base's are never stored.
        await this.useDiff(() => root.remove(FILES.diff)).catch(() => undefined);
      },
    };
  }

  async resume(): Promise<void> {
    this.stopped ??= await this.step('resume', () => this.takeStock());
    if (!this.stopped) return;
    const { root, api } = this.process;
    if (this.dirtyPagesLost && !(await root.has(FILES.dirtyPagesLost))) {
      await root.create(FILES.dirtyPagesLost, '');
    }
    await this.step('resume', () => api.call('PATCH', '/vm', { state: 'Resumed' }));
    this.stopped = false;
  }

  private async snapshot(type: 'Diff' | 'Full'): Promise<void> {
    try {
      await this.process.api.call('PUT', '/snapshot/create', {
        snapshot_type: type,
        snapshot_path: `/${FILES.savedState}`,
        mem_file_path: `/${FILES.diff}`,
      });
    } finally {
      // A snapshot makes the guest forget its connections, but Firecracker leaves our ends open.
      for (const channel of this.channels) channel.destroy();
    }
  }

  /**
   * Whether the earlier owner left the guest paused. If so, it may have taken no snapshot, which
   * vsock needs, or one that failed.
   */
  private async takeStock(): Promise<boolean> {
    const { root, api } = this.process;
    this.dirtyPagesLost = await root.has(FILES.dirtyPagesLost);
    const { state } = instanceInfo.parse(JSON.parse(await api.call('GET', '/')));
    if (state !== 'Paused') return false;
    this.dirtyPagesLost = true;
    // Even one that fails resets vsock, and the next capture writes every page in any case.
    await this.snapshot('Diff').catch(() => undefined);
    return true;
  }

  private async patchDrive(id: string | undefined, change: object): Promise<void> {
    await this.process.api.call('PATCH', `/drives/${id}`, { drive_id: id, ...change });
  }

  private requireGuest(): void {
    if (!this.hasGuest) throw new Error('this VMM runs no guest');
  }

  private attach({ id }: BlockExport, name: string): Promise<void> {
    return this.blockd.attach({ id, pid: this.pid, path: `/${name}`, uid: this.process.uid });
  }

  private useDiff<T>(work: () => Promise<T>): Promise<T> {
    const done = this.diffInUse.then(work);
    // The caller of `work` gets its error. Those who come after only wait for their turn.
    this.diffInUse = done.catch(() => undefined);
    return done;
  }

  /** Runs `work` under the deadline. If the VMM dies, its last words are the better error. */
  private step<T>(name: string, work: () => Promise<T>): Promise<T> {
    const explained = work().catch(async (error: NodeJS.ErrnoException) => {
      const hungUp = ['ECONNRESET', 'ECONNREFUSED', 'EPIPE'].includes(error.code ?? '');
      if (!hungUp) throw error;
      throw new Error(`${name}: ${(await this.exited).cause}`, { cause: error });
    });
    return this.process.watch.during(name, explained);
  }
}
