import { OffshootError } from '@offshoot/contracts';

/** What one layer may ask for, besides the room on its disk. */
export const LIMITS = {
  /** Entries of the tar, and their extended attributes. */
  entries: 2_000_000,
  /**
   * Memory for the names that it adds or visits, which stay until it ends. This also keeps a folder
   * within what two levels of index can hold.
   */
  heldBytes: 256 * 1024 * 1024,
  /** Names looked up to resolve all its paths, through symbolic links too. */
  steps: 100_000_000,
  /** What the tar may hold besides a disk's worth of content. */
  headerBytes: 2 * 1024 ** 3,
  fileBytes: 1024 ** 4,
  depth: 2048,
  pathBytes: 4095,
  nameBytes: 255,
  symlinkHops: 255,
  links: 65_000,
} as const;

export function doesNotFit(what: string, diskBytes: number): OffshootError {
  const mib = Math.floor(diskBytes / 1024 ** 2);
  return new OffshootError('too_large', `${what} do not fit a disk of ${mib} MiB`);
}

const EXCESS = {
  entries: `has more than ${LIMITS.entries} entries and attributes`,
  heldBytes: `has too many names: they take over ${LIMITS.heldBytes / 1024 ** 2} MiB of memory`,
  steps: `has paths that take more than ${LIMITS.steps} steps to resolve`,
};

/** Counts what a layer has used of its limits. */
export class Budget {
  private readonly used = { entries: 0, heldBytes: 0, steps: 0 };

  spend(what: keyof typeof EXCESS, amount: number): void {
    this.used[what] += amount;
    if (this.used[what] > LIMITS[what]) {
      throw new OffshootError('too_large', `the layer ${EXCESS[what]}`);
    }
  }
}
