/** Settles as `promise` does, or rejects with the signal's reason as soon as there is one. */
export function unlessAborted<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason as Error);
    signal.addEventListener('abort', abort, { once: true });
    void promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
    if (signal.aborted) abort();
  });
}

/** Lets a fixed number of holders in at once, in the order that they came. */
export class Slots {
  private readonly queue = new Set<() => void>();

  constructor(private free: number) {}

  /** Resolves with the function that gives the slot back. */
  async take(signal: AbortSignal): Promise<() => void> {
    signal.throwIfAborted();
    if (this.free > 0) {
      this.free--;
    } else {
      let admit!: () => void;
      const admitted = new Promise<void>((resolve) => (admit = resolve));
      this.queue.add(admit);
      await unlessAborted(admitted, signal).catch((reason: unknown) => {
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

/** One holder for each key. */
export class Claims {
  private readonly held = new Map<string, Promise<void>>();

  /** Resolves with the function that gives the key back. */
  async take(key: string, signal: AbortSignal): Promise<() => void> {
    for (let other = this.held.get(key); other; other = this.held.get(key)) {
      await unlessAborted(other, signal);
    }
    let release!: () => void;
    this.held.set(key, new Promise<void>((resolve) => (release = resolve)));
    return () => {
      this.held.delete(key);
      release();
    };
  }
}
