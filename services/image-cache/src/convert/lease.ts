import { untilAborted, type Slots } from '@offshoot/service';

/** A slot that goes to the next in line while its holder is kept waiting for input. */
export class Lease {
  private giveBack: (() => void) | undefined;
  private waitedMs = 0;
  private hasEnded = false;

  constructor(
    private readonly slots: Slots,
    /** Counted over all waits of one turn, so that a trickle cannot keep the slot either. */
    private readonly maxWaitMs: number,
    private readonly signal: AbortSignal,
  ) {}

  async take(): Promise<void> {
    this.giveBack = await this.slots.take(this.signal);
    this.waitedMs = 0;
    if (this.hasEnded) this.pass();
  }

  /** Resolves as `input` does, once the slot is held again. One wait at a time. */
  async waitFor<T>(input: Promise<T>): Promise<T> {
    const startedMs = performance.now();
    const timer = setTimeout(() => this.pass(), Math.max(0, this.maxWaitMs - this.waitedMs));
    const value = await untilAborted(input, this.signal).finally(() => clearTimeout(timer));
    this.waitedMs += performance.now() - startedMs;
    if (!this.giveBack) await this.take();
    return value;
  }

  end(): void {
    this.hasEnded = true;
    this.pass();
  }

  private pass(): void {
    this.giveBack?.();
    this.giveBack = undefined;
  }
}
