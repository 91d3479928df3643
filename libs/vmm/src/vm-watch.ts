import { setTimeout as sleep } from 'node:timers/promises';
import type { VmExit } from './driver';
import type { Jail } from './jail';

const MAX_POLL_MS = 50;

/** Settles as `work` does, unless the VMM ends or the time runs out first. */
export class VmWatch {
  private exit: VmExit | undefined;
  private readonly waiting = new Set<(exit: VmExit) => void>();

  constructor(
    private readonly jail: Pick<Jail, 'exited' | 'haltedUntilMs'>,
    private readonly timeoutMs: number,
  ) {
    void jail.exited.then((exit) => {
      this.exit = exit;
      for (const fail of this.waiting) fail(exit);
    });
  }

  during<T>(step: string, work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const settle = (finish: () => void) => {
        clearTimeout(timer);
        this.waiting.delete(fail);
        finish();
      };
      const fail = ({ cause }: VmExit) => settle(() => reject(new Error(`${step}: ${cause}`)));
      const timer = setTimeout(() => {
        const wasHalted = this.jail.haltedUntilMs > performance.now() - this.timeoutMs;
        if (wasHalted) timer.refresh();
        else fail({ cause: `no end in ${this.timeoutMs} ms` });
      }, this.timeoutMs);
      work.then(
        (value) => settle(() => resolve(value)),
        (error: Error) => settle(() => reject(error)),
      );
      if (this.exit) fail(this.exit);
      else this.waiting.add(fail);
    });
  }
}

/** Repeats `attempt`, ever more slowly, until it gives a result or `watch` ends the step. */
export async function poll<T>(
  watch: VmWatch,
  step: string,
  attempt: (over: AbortSignal) => T | false | Promise<T | false>,
): Promise<T> {
  const over = new AbortController();
  const repeat = async () => {
    for (let pauseMs = 1; ; pauseMs = Math.min(pauseMs * 1.2, MAX_POLL_MS)) {
      const result = await attempt(over.signal);
      if (result !== false) return result;
      await sleep(pauseMs, undefined, { signal: over.signal });
    }
  };
  try {
    return await watch.during(step, repeat());
  } catch (error) {
    over.abort();
    throw error;
  }
}
