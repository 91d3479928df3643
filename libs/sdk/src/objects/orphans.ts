import type { CallOptions } from '../types';

/** How long a client that is closing waits for what aborted calls have left to be undone. */
const PATIENCE_MS = 10_000;

/** Undoes what a call makes after its caller has stopped waiting, since nobody learns its id. */
export class Orphans {
  private readonly pending = new Set<Promise<unknown>>();

  /**
   * An abort rejects at once, and leaves `make` to finish. A caller who chose the idempotency key
   * can still get the result by repeating the call, so then nothing is undone.
   */
  async guard<Input extends CallOptions, Made>(
    input: Input,
    make: (input: Input) => Promise<Made>,
    undo: (made: Made) => Promise<unknown>,
  ): Promise<Made> {
    const signal = input?.signal;
    if (!signal || typeof input.idempotencyKey === 'string') return make(input);
    signal.throwIfAborted();
    const making = make({ ...input, signal: undefined });
    return new Promise((resolve, reject) => {
      const abandon = () => {
        this.undo(making.then(undo));
        reject(signal.reason as Error);
      };
      signal.addEventListener('abort', abandon);
      const settle =
        <T>(how: (outcome: T) => void) =>
        (outcome: T) => {
          signal.removeEventListener('abort', abandon);
          how(outcome);
        };
      making.then(settle(resolve), settle(reject));
    });
  }

  /** Lets `work` go on in the background. */
  undo(work: Promise<unknown>): void {
    // The caller has gone, so a failure has nobody to be told to. Timeouts clear up after it.
    const done = work.catch(() => undefined).finally(() => this.pending.delete(done));
    this.pending.add(done);
  }

  async settled(): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    const patience = new Promise((over) => (timer = setTimeout(over, PATIENCE_MS)));
    await Promise.race([Promise.all(this.pending), patience]);
    clearTimeout(timer);
  }
}
