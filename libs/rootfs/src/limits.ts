import { OffshootError } from '@offshoot/contracts';

/** What one layer may ask for, besides the room on its disk. */
export const LIMITS = {
  /** Entries of the tar, with the folders that they imply. */
  entries: 2_000_000,
  /** Names, link targets and folders' attributes, which stay in memory until the layer ends. */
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
  entries: `has more than ${LIMITS.entries} entries`,
  heldBytes: `has more than ${LIMITS.heldBytes} bytes of names and attributes`,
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
