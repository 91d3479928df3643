import { setTimeout as sleep } from 'node:timers/promises';
import type { BlockExport } from '@offshoot/block-client';
import type { LayerRef, Shape } from '@offshoot/contracts';
import type { Storage } from './layer-stack';
import { filesAmong } from './layers';
import { WorkingSets } from './working-sets';

/** Templates whose pages stay cached although no clone of them runs. */
const MAX_IDLE = 32;
/** By then the export's own cache has what its guests need, and the layers' would be a second copy. */
const UNCACHE_AFTER_MS = 5000;

interface Shared {
  key: string;
  serial: number;
  layers: LayerRef[];
  served: Promise<BlockExport>;
  closing: AbortController;
  users: number;
  linger: boolean;
}

export interface MemoryStack {
  memory: LayerRef[];
  shape: Shape;
}

export interface MemoryLease {
  served: BlockExport;
  /** Says that the guest has answered, so that what it touched until now can be studied. */
  answered(): void;
  release(): Promise<void>;
}

/** An export to use: the stack's own that an earlier process opened, or one to fill. */
interface Given {
  open?: BlockExport;
  vacant?: BlockExport;
}

type Listener = (serial: number | undefined, key: string) => void;

/** One export for each memory stack, however many guests map it: they share its page cache. */
export class MemoryExports {
  /** Least recently used first. */
  private readonly open = new Map<string, Shared>();

  private readonly listeners: Listener[] = [];
  private opened = 0;

  readonly workingSets: WorkingSets;

  constructor(private readonly storage: Storage) {
    this.workingSets = new WorkingSets(storage);
  }

  keyOf({ memory, shape }: MemoryStack): string {
    return [shape.memoryMib, ...memory.map(({ id }) => id)].join();
  }

  /** Tells the stack's export from any that it had before. Undefined if it has none. */
  serialOf(stack: MemoryStack): number | undefined {
    return this.open.get(this.keyOf(stack))?.serial;
  }

  onForgotten(listener: Listener): void {
    this.listeners.push(listener);
  }

  /** With `linger`, the export outlives its last guest, for the next one. */
  async acquire(stack: MemoryStack, linger: boolean, given: Given = {}): Promise<MemoryLease> {
    const { layers } = this.storage;
    const key = this.keyOf(stack);
    const shared = this.open.get(key) ?? this.create(key, stack, given);
    // The guest reads these for as long as it runs, even once its own stack has merged them away.
    layers.hold(stack.memory);
    this.open.delete(key);
    this.open.set(key, shared);
    shared.users++;
    shared.linger ||= linger;
    const release = () => {
      shared.users--;
      layers.release(stack.memory);
      return this.closeIdle();
    };
    try {
      const served = await shared.served;
      return { served, release, answered: () => void this.workingSets.learn(stack.memory, served) };
    } catch (error) {
      shared.linger = false;
      await release();
      throw error;
    }
  }

  /** No more guests will come for this stack. */
  forget(stack: MemoryStack): Promise<void> {
    const key = this.keyOf(stack);
    const shared = this.open.get(key);
    if (shared) shared.linger = false;
    for (const listener of this.listeners) listener(shared?.serial, key);
    return this.closeIdle();
  }

  private create(key: string, { memory, shape }: MemoryStack, given: Given): Shared {
    const { blockd, layers } = this.storage;
    // Its guests hold the blobs. Idle, it must not keep a deleted template's from being collected.
    const files = filesAmong(memory);
    layers.hold(files);
    const closing = new AbortController();
    const open = async () => {
      const sizeBytes = shape.memoryMib * 2 ** 20;
      const into = given.vacant?.id;
      const opened = await blockd.openMemory({
        layers: memory.map(layers.pathOf),
        sizeBytes,
        into,
      });
      void this.workingSets.prefetch(memory, opened);
      return opened;
    };
    const served = given.open ? Promise.resolve(given.open) : open();
    if (files.length > 0) {
      // A cache that stays costs only memory that the kernel can take back.
      sleep(UNCACHE_AFTER_MS, undefined, { signal: closing.signal, ref: false })
        .then(() => blockd.uncache(files.map(layers.pathOf)))
        .catch(() => undefined);
    }
    return { key, serial: ++this.opened, layers: files, served, closing, users: 0, linger: false };
  }

  private async closeIdle(): Promise<void> {
    const idle = [...this.open.values()].filter(({ users }) => users === 0);
    const kept = new Set(idle.filter(({ linger }) => linger).slice(-MAX_IDLE));
    await Promise.all(idle.filter((each) => !kept.has(each)).map((each) => this.close(each)));
  }

  private async close({ key, layers, served, closing }: Shared): Promise<void> {
    this.open.delete(key);
    closing.abort();
    try {
      // An export that never opened has already failed the guest that asked for it.
      const opened = await served.catch(() => undefined);
      if (opened) await this.storage.blockd.close(opened.id);
    } finally {
      this.storage.layers.release(layers);
    }
  }
}
