import { open } from 'node:fs/promises';
import type { BlockExport, ByteRange } from '@offshoot/block-client';
import type { LayerRef } from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';
import pLimit from 'p-limit';
import type { Storage } from './layer-stack';

const FAMILIES_KEPT = 1024;
/** More than this is a guest at work. A start can reach 80 MiB, since a fault in QEMU's mapping may read 4 MiB. */
const MAX_BYTES = 128 * 2 ** 20;
const CHUNK_BYTES = 2 ** 20;
/** A read may wait for image-cache, and must leave some of Node's four file threads free. */
const PARALLEL_READS = 2;

/** The bytes are read only to bring them into the page cache, so every reader shares this. */
const discard = Buffer.allocUnsafe(CHUNK_BYTES);

/**
 * The pages that a restored guest touches before its first reply. They are its kernel's and its
 * agent's, which stay where they are, so all snapshots that descend from one boot share them.
 */
export class WorkingSets {
  private readonly byFamily = new LRUCache<string, ByteRange[]>({ max: FAMILIES_KEPT });

  private readonly limit = pLimit(PARALLEL_READS);

  constructor(private readonly storage: Pick<Storage, 'blockd' | 'log'>) {}

  get isReading(): boolean {
    return this.limit.activeCount > 0;
  }

  /**
   * Fills a new export's page cache while its VMM gets ready, in place of a fault for each page.
   * Never fails: a page that cannot be read fails the guest that needs it.
   */
  async prefetch([root]: LayerRef[], { path }: BlockExport, signal: AbortSignal): Promise<void> {
    const ranges = root && this.byFamily.get(root.id);
    if (!ranges) return;
    try {
      const file = await open(path, 'r');
      try {
        for (const [start, length] of ranges) {
          for (let done = 0; done < length; done += CHUNK_BYTES) {
            const bytes = Math.min(length - done, CHUNK_BYTES);
            await this.limit(() => {
              signal.throwIfAborted();
              return file.read(discard, 0, bytes, start + done);
            });
          }
        }
      } finally {
        await file.close();
      }
    } catch (err) {
      this.storage.log.debug({ err }, 'a prefetch stopped early');
    }
  }

  /** Call it when a guest has just answered. The first guest of each family is the one studied. */
  async learn([root]: LayerRef[], { id }: BlockExport): Promise<void> {
    if (!root || this.byFamily.has(root.id)) return;
    // Without it, later guests only start a little more slowly.
    const ranges = await this.storage.blockd.servedRanges(id).catch(() => undefined);
    if (ranges) this.adopt([root], ranges);
  }

  /** Takes what was learnt elsewhere. */
  adopt([root]: LayerRef[], ranges: ByteRange[]): void {
    const bytes = ranges.reduce((sum, [, length]) => sum + length, 0);
    if (root) this.byFamily.set(root.id, bytes <= MAX_BYTES ? ranges : []);
  }
}
