/** What one start found in the cache, and what was fetched for it. Hits and misses are in chunks. */
export interface Tally {
  hits: number;
  misses: number;
  fetchedBytes: number;
}

/** Counts the use of chosen blobs for a while. Starts that overlap on a blob each count all of it. */
export class Tallies {
  private readonly open = new Map<Tally, Set<string>>();

  /** `report` gets the counts when `work` has ended, however it ends. */
  async during<T>(
    digests: string[],
    work: () => Promise<T>,
    report: (tally: Tally) => void,
  ): Promise<T> {
    const tally = { hits: 0, misses: 0, fetchedBytes: 0 };
    this.open.set(tally, new Set(digests));
    try {
      return await work();
    } finally {
      this.open.delete(tally);
      report(tally);
    }
  }

  add(digest: string, what: keyof Tally, amount = 1): void {
    for (const [tally, digests] of this.open) if (digests.has(digest)) tally[what] += amount;
  }
}
