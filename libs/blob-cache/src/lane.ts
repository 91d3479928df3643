/** A fetch that has brought nothing for this long is waiting, and uses no bandwidth. */
const SILENT_MS = 1000;

/** One fetch's place in a lane. */
export interface Slot {
  /** Bytes have arrived. */
  progress(): void;
  release(): void;
}

interface Tally {
  fetches: number;
  silent: number;
}

/**
 * Limits the fetches in progress, in all and for each blob. Silent ones count only against their
 * own blob, so however many blobs an outage holds up, the others are still fetched.
 */
export class Lane {
  private readonly blobs = new Map<string, Tally>();
  private active = 0;

  constructor(
    private readonly limits: { all: number; ofBlob: number },
    /** Called when there may be room for another fetch. */
    private readonly onRoom: () => void,
  ) {}

  admits(digest: string): boolean {
    const { fetches = 0, silent = 0 } = this.blobs.get(digest) ?? {};
    return fetches < this.limits.ofBlob && (silent > 0 || this.active < this.limits.all);
  }

  enter(digest: string): Slot {
    const tally = this.blobs.get(digest) ?? { fetches: 0, silent: 0 };
    this.blobs.set(digest, tally);
    tally.fetches++;
    this.active++;
    let silent = false;
    const mark = (now: boolean) => {
      const change = Number(now) - Number(silent);
      silent = now;
      tally.silent += change;
      this.active -= change;
    };
    // Or an outage's queue would take every place again, a second at a time.
    mark(tally.silent > 0);
    const timer = setTimeout(() => {
      mark(true);
      this.onRoom();
    }, SILENT_MS);
    return {
      progress() {
        mark(false);
        timer.refresh();
      },
      release: () => {
        clearTimeout(timer);
        mark(false);
        this.active--;
        if (--tally.fetches === 0) this.blobs.delete(digest);
        this.onRoom();
      },
    };
  }
}
