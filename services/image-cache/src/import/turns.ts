import { KeyedQueue } from '@offshoot/service';

/** Runs work one at a time for each key, so that later work finds what earlier work has cached. */
export class Turns {
  private readonly queue = new KeyedQueue();

  busy(key: string): boolean {
    return this.queue.busy(key);
  }

  /** An abort ends the wait for a turn. Work that has begun is waited for. */
  run<T>(key: string, signal: AbortSignal, work: () => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const abort = () => reject(signal.reason as Error);
      if (signal.aborted) return abort();
      signal.addEventListener('abort', abort, { once: true });
      this.queue
        .run(key, () => {
          signal.removeEventListener('abort', abort);
          signal.throwIfAborted();
          return work();
        })
        .then(resolve, reject);
    });
  }
}
