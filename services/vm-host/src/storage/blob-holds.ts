import { LRUCache } from 'lru-cache';

const RELEASES_KEPT = 200_000;

/** The blobs that this node depends on, which the store's collector must leave alone. */
export class BlobHolds {
  private readonly holders = new Map<string, number>();
  private readonly releasedMs = new LRUCache<string, number>({
    maxSize: RELEASES_KEPT,
    sizeCalculation: () => 1,
  });

  constructor(private readonly clock: () => number = () => performance.now()) {}

  hold(digest: string): void {
    this.holders.set(digest, (this.holders.get(digest) ?? 0) + 1);
  }

  release(digest: string): void {
    const remaining = (this.holders.get(digest) ?? 0) - 1;
    if (remaining > 0) return void this.holders.set(digest, remaining);
    this.holders.delete(digest);
    this.releasedMs.set(digest, this.clock());
  }

  has(digest: string): boolean {
    return this.holders.has(digest);
  }

  /** Those that were let go of late count too, since they may be on their way to another node. */
  within(ms: number): string[] {
    const sinceMs = this.clock() - ms;
    const released = [...this.releasedMs].filter(([, atMs]) => atMs >= sinceMs);
    return [...new Set([...this.holders.keys(), ...released.map(([digest]) => digest)])];
  }
}
