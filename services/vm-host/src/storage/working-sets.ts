import type { BlockExport, ByteRange } from '@offshoot/block-client';
import type { LayerRef } from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';
import type { Storage } from './layer-stack';

const FAMILIES_KEPT = 1024;
/** More than this is a guest at work. */
const MAX_BYTES = 48 * 2 ** 20;

/**
 * The pages that a restored guest touches before its first reply. They are its kernel's and its
 * agent's, which stay where they are, so all snapshots that descend from one boot share them.
 */
export class WorkingSets {
  private readonly byFamily = new LRUCache<string, ByteRange[]>({ max: FAMILIES_KEPT });

  constructor(private readonly storage: Pick<Storage, 'blockd' | 'log'>) {}

  /**
   * Fills a new export's page cache while its VMM gets ready, in place of a fault for each page.
   * Never fails: a page that cannot be read fails the guest that needs it.
   */
  async prefetch([root]: LayerRef[], { id }: BlockExport): Promise<void> {
    const { blockd, log } = this.storage;
    const ranges = root && this.byFamily.get(root.id);
    if (!ranges) return;
    await blockd.prefetch(id, ranges).catch((err: unknown) => log.debug({ err }, 'no prefetch'));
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
