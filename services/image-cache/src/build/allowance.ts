import { setImmediate } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';
import { MAX_CONTEXT_ENTRIES } from '@offshoot/dockerfile';

const MAX_METADATA_BYTES = 128 * 2 ** 20;
const LONGEST_TURN_MS = 20;

/** Bounds what a hostile list of files can cost: memory, and time in which nothing else runs. */
export class Allowance {
  private entries = 0;
  private metadataBytes = 0;
  private yieldedMs = performance.now();

  /** `what` starts the message of a refusal. */
  constructor(
    private readonly what: string,
    private readonly signal: AbortSignal,
  ) {}

  /** Counts one entry, with the bytes of its names and attributes. */
  async take(metadataBytes: number): Promise<void> {
    if (++this.entries > MAX_CONTEXT_ENTRIES) {
      throw new OffshootError('too_large', `${this.what} has over ${MAX_CONTEXT_ENTRIES} entries`);
    }
    if ((this.metadataBytes += metadataBytes) > MAX_METADATA_BYTES) {
      const limit = `${MAX_METADATA_BYTES / 2 ** 20} MiB of names and attributes`;
      throw new OffshootError('too_large', `${this.what} has over ${limit}`);
    }
    await this.pace();
  }

  /** Lets other work run now and then, and notices a cancellation. */
  async pace(): Promise<void> {
    if (performance.now() - this.yieldedMs < LONGEST_TURN_MS) return;
    await setImmediate();
    this.signal.throwIfAborted();
    this.yieldedMs = performance.now();
  }
}
