import type { Bus } from '@offshoot/bus';
import { snapshotStoreCalls, type BlobRef } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { patiently } from './patience';
import type { Progress, Watcher } from './progress';

const DIGESTS_PER_CALL = 5000;
const RENEWALS_PER_GRACE = 4;
const CHECK_MS = 250;

/** Keeps snapshot-store's collector off the blobs that no template or snapshot names yet. */
export class Retention {
  private readonly held = new Set<Set<string>>();
  private readonly renewals: Repeating;
  private graceMs = Infinity;
  private renewedAtMs = performance.now();

  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    log: Logger,
  ) {
    this.renewals = repeat('the retention of blobs', CHECK_MS, log, () => this.renewIfDue());
  }

  /** For `forMs`, and the collector's grace at least. It must come before any look at the store. */
  readonly retain = async (digests: string[], forMs = 0): Promise<void> => {
    for (let start = 0; start < digests.length; start += DIGESTS_PER_CALL) {
      const request = { digests: digests.slice(start, start + DIGESTS_PER_CALL), forMs };
      ({ graceMs: this.graceMs } = await this.bus.call(snapshotStoreCalls.retain, request));
    }
  };

  /** Gives `work` a `keep`, whose blobs stay retained until the work has ended. */
  async during<Given extends Watcher, T>(
    watcher: Given,
    work: (progress: Given & Progress) => Promise<T>,
  ): Promise<T> {
    const digests = new Set<string>();
    const keep = async (blobs: BlobRef[]) => {
      const added = blobs.map(({ digest }) => digest).filter((digest) => !digests.has(digest));
      for (const digest of added) digests.add(digest);
      await patiently(watcher.signal, () => this.retain(added));
    };
    this.held.add(digests);
    try {
      return await work({ ...watcher, keep });
    } finally {
      this.held.delete(digests);
    }
  }

  stop(): void {
    // A renewal in flight may be waiting for NATS, and is of no more use.
    void this.renewals.stop();
  }

  private async renewIfDue(): Promise<void> {
    const now = performance.now();
    if (now - this.renewedAtMs < this.graceMs / RENEWALS_PER_GRACE) return;
    await this.retain([...new Set([...this.held].flatMap((digests) => [...digests]))]);
    this.renewedAtMs = now;
  }
}
