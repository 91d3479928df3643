import { readFileSync } from 'node:fs';
import { availableParallelism, loadavg } from 'node:os';
import { OffshootError, STARTING_GUEST_MIB, type Shape } from '@offshoot/contracts';

export function hostMemory(): { memoryTotalMib: number; memoryAvailableMib: number } {
  const text = readFileSync('/proc/meminfo', 'utf8');
  const mib = (field: string) =>
    Number(new RegExp(`^${field}: +(\\d+)`, 'm').exec(text)?.[1]) >>> 10;
  return { memoryTotalMib: mib('MemTotal'), memoryAvailableMib: mib('MemAvailable') };
}

/** Tells whether less than `belowMib` is available, by default a tenth of all memory. */
export function memoryShortage(belowMib = hostMemory().memoryTotalMib / 10): () => boolean {
  return () => hostMemory().memoryAvailableMib < belowMib;
}

/** The last minute's load average, for each processor. */
export const hostLoad = (): number =>
  Math.round((100 * (loadavg()[0] ?? 0)) / availableParallelism()) / 100;

/** Decides whether one more guest may start. Guests take memory as they use it, not by their size. */
export class Capacity {
  private starting = 0;

  constructor(
    readonly maxSandboxes: number,
    private readonly reservedMib: number,
  ) {}

  /** Runs `start` if there is room beside `running` guests and those that are starting. */
  async admit<T>(shape: Shape, running: number, start: () => Promise<T>): Promise<T> {
    const { memoryTotalMib, memoryAvailableMib } = hostMemory();
    if (shape.memoryMib > memoryTotalMib) {
      const message = `the node has ${memoryTotalMib} MiB, too little for a guest of ${shape.memoryMib}`;
      throw new OffshootError('no_capacity', message, { retryable: false });
    }
    if (running + this.starting >= this.maxSandboxes) {
      throw new OffshootError(
        'no_capacity',
        `the node runs its most, ${this.maxSandboxes} sandboxes`,
      );
    }
    if (memoryAvailableMib - (this.starting + 1) * STARTING_GUEST_MIB < this.reservedMib) {
      throw new OffshootError(
        'no_capacity',
        `the node has only ${memoryAvailableMib} MiB available`,
      );
    }
    this.starting++;
    try {
      return await start();
    } finally {
      this.starting--;
    }
  }
}
