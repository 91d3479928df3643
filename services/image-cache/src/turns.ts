import type { Locks } from '@offshoot/redis';
import { KeyedQueue, untilAborted } from '@offshoot/service';

/** A turn that takes this long to come is another replica's. */
const NOTICE_MS = 500;

/**
 * One holder for each key, so that later work finds what earlier work has cached. With `locks` that
 * holds across replicas. A turn only saves work, so while Redis is away each replica goes on alone.
 */
export class Turns {
  private readonly queue = new KeyedQueue();

  constructor(private readonly locks?: Pick<Locks, 'run'>) {}

  /** Resolves with the function that gives the key back. An abort ends the wait. */
  async take(key: string, signal: AbortSignal, onWait?: () => void): Promise<() => void> {
    signal.throwIfAborted();
    let release!: () => void;
    const released = new Promise<void>((resolve) => (release = resolve));
    const isBusy = this.queue.busy(key);
    if (isBusy) onWait?.();
    const notice = onWait && !isBusy ? setTimeout(onWait, NOTICE_MS) : undefined;
    const granted = new Promise<void>((grant) => {
      const hold = () => {
        grant();
        return released;
      };
      void this.queue.run(key, () => this.locks?.run(key, hold, signal).catch(hold) ?? hold());
    });
    try {
      await untilAborted(granted, signal);
      signal.throwIfAborted();
      return release;
    } catch (reason) {
      release();
      throw reason;
    } finally {
      clearTimeout(notice);
    }
  }

  /** Work that has begun is waited for, even after an abort. */
  async run<T>(key: string, signal: AbortSignal, work: () => Promise<T>, onWait?: () => void) {
    const release = await this.take(key, signal, onWait);
    try {
      return await work();
    } finally {
      release();
    }
  }
}
