import { setTimeout as sleep } from 'node:timers/promises';

/** Stops waiting for `work` at an abort, with the signal's reason. The work itself goes on. */
export function untilAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason as Error);
    if (signal.aborted) abort();
    signal.addEventListener('abort', abort);
    void work.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
  });
}

/** Sleeps, or throws the signal's own reason. */
export async function delay(ms: number, signal: AbortSignal): Promise<void> {
  await sleep(ms, undefined, { signal }).catch(() => signal.throwIfAborted());
}

/** Lets a fixed number of holders in at once, in the order that they came. */
export class Slots {
  private readonly queue = new Set<() => void>();

  constructor(private free: number) {}

  get isFull(): boolean {
    return this.free === 0;
  }

  /** An abort ends the wait. Work that has begun keeps its slot until it has ended. */
  async run<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
    const giveBack = await this.take(signal);
    try {
      return await work();
    } finally {
      giveBack();
    }
  }

  /** Resolves with the function that gives the slot back. */
  async take(signal: AbortSignal): Promise<() => void> {
    signal.throwIfAborted();
    if (this.free > 0) {
      this.free--;
    } else {
      let admit!: () => void;
      const admitted = new Promise<void>((resolve) => (admit = resolve));
      this.queue.add(admit);
      await untilAborted(admitted, signal).catch((reason: unknown) => {
        if (!this.queue.delete(admit)) this.give();
        throw reason;
      });
    }
    return () => this.give();
  }

  private give(): void {
    const [next] = this.queue;
    if (next) {
      this.queue.delete(next);
      next();
    } else {
      this.free++;
    }
  }
}
