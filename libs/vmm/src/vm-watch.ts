import { setTimeout as sleep } from 'node:timers/promises';
import type { VmExit } from './driver';

const MAX_POLL_MS = 50;

/** Settles as `work` does, unless the VMM ends or the time runs out first. */
export class VmWatch {
  private exit: VmExit | undefined;
  private readonly waiting = new Set<(exit: VmExit) => void>();

  constructor(
    exited: Promise<VmExit>,
    private readonly timeoutMs: number,
  ) {
    void exited.then((exit) => {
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
      const timer = setTimeout(fail, this.timeoutMs, { cause: `no end in ${this.timeoutMs} ms` });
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
