import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode } from '@offshoot/contracts';
import { detached, type Logger } from '@offshoot/telemetry';

const RETRY_MS = 100;

export interface Repeating {
  /** Runs the task now, or once more after the run in progress. */
  soon(): void;
  /** Waits for the run in progress. */
  stop(): Promise<void>;
}

/** Runs a task at once and then after each interval. A failure is logged when it first appears. */
export function repeat(
  name: string,
  intervalMs: number,
  log: Logger,
  task: () => Promise<void>,
): Repeating {
  const state = { stopped: false, again: false, wake: () => {} };
  const loop = detached(async () => {
    let lastFailure: string | undefined;
    while (!state.stopped) {
      state.again = false;
      try {
        await task();
        lastFailure = undefined;
      } catch (err) {
        if (String(err) !== lastFailure) log.warn({ err }, `${name} failed, and will be retried`);
        lastFailure = String(err);
      }
      if (state.again || state.stopped) continue;
      await new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, intervalMs);
        state.wake = () => {
          clearTimeout(timer);
          resolve();
        };
      });
    }
  });
  return {
    soon() {
      state.again = true;
      state.wake();
    },
    stop() {
      state.stopped = true;
      state.wake();
      return loop;
    },
  };
}

/** Repeats a call that is safe to repeat while its service is `unavailable`, up to a deadline. */
export async function untilAvailable<T>(deadlineMs: number, call: () => Promise<T>): Promise<T> {
  const deadline = performance.now() + deadlineMs;
  for (;;) {
    try {
      return await call();
    } catch (error) {
      if (!hasCode(error, 'unavailable') || performance.now() > deadline) throw error;
      await sleep(RETRY_MS);
    }
  }
}
