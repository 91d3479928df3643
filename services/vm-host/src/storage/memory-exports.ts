import type { BlockExport } from '@offshoot/block-client';
import type { LayerRef, Shape } from '@offshoot/contracts';
import type { Storage } from './layer-stack';
import { filesAmong } from './layers';
import { WorkingSets } from './working-sets';

/** Templates whose pages stay cached although no clone of them runs. */
const MAX_IDLE = 32;

interface Shared {
  key: string;
  layers: LayerRef[];
  served: Promise<BlockExport>;
  prefetch: AbortController;
  users: number;
  linger: boolean;
}

interface MemoryStack {
  memory: LayerRef[];
  shape: Shape;
}

export interface MemoryLease {
  served: BlockExport;
  /** Says that the guest has answered, so that what it touched until now can be studied. */
  answered(): void;
  release(): Promise<void>;
}

const keyOf = ({ memory, shape }: MemoryStack) =>
  [shape.memoryMib, ...memory.map(({ id }) => id)].join();

/** One export for each memory stack, however many guests map it: they share its page cache. */
export class MemoryExports {
  /** Least recently used first. */
  private readonly open = new Map<string, Shared>();

  readonly workingSets: WorkingSets;

  constructor(private readonly storage: Storage) {
    this.workingSets = new WorkingSets(storage);
  }

  /**
   * With `linger`, the export outlives its last guest, for the next one. `inherited` is the stack's
   * export that an earlier process opened.
   */
  async acquire(
    stack: MemoryStack,
    linger: boolean,
    inherited?: BlockExport,
  ): Promise<MemoryLease> {
    const { layers } = this.storage;
    const key = keyOf(stack);
    const shared = this.open.get(key) ?? this.create(key, stack, inherited);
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
    const shared = this.open.get(keyOf(stack));
    if (shared) shared.linger = false;
    return this.closeIdle();
  }

  private create(key: string, { memory, shape }: MemoryStack, inherited?: BlockExport): Shared {
    const { blockd, layers } = this.storage;
    // Its guests hold the blobs. Idle, it must not keep a deleted template's from being collected.
    const files = filesAmong(memory);
    layers.hold(files);
    const prefetch = new AbortController();
    const open = async () => {
      const sizeBytes = shape.memoryMib * 2 ** 20;
      const opened = await blockd.openMemory({ layers: memory.map(layers.pathOf), sizeBytes });
      void this.workingSets.prefetch(memory, opened, prefetch.signal);
      return opened;
    };
    const served = inherited ? Promise.resolve(inherited) : open();
    return { key, layers: files, served, prefetch, users: 0, linger: false };
  }

  private async closeIdle(): Promise<void> {
    const idle = [...this.open.values()].filter(({ users }) => users === 0);
    const kept = new Set(idle.filter(({ linger }) => linger).slice(-MAX_IDLE));
    await Promise.all(idle.filter((each) => !kept.has(each)).map((each) => this.close(each)));
  }

  private async close({ key, layers, served, prefetch }: Shared): Promise<void> {
    this.open.delete(key);
    // Not awaited: its read may be behind another export's, which waits for image-cache.
    prefetch.abort();
    try {
      // An export that never opened has already failed the guest that asked for it.
      const opened = await served.catch(() => undefined);
      if (opened) await this.storage.blockd.close(opened.id);
    } finally {
      this.storage.layers.release(layers);
    }
  }
}
