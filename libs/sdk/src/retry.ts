import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';

const FIRST_DELAY_MS = 50;
const MAX_DELAY_MS = 1000;

/** Sleeps, or throws the signal's own reason. */
export async function delay(ms: number, signal?: AbortSignal): Promise<void> {
  await sleep(ms, undefined, { signal }).catch(() => signal?.throwIfAborted());
}

/**
 * Repeats `attempt` while it fails with a retryable error. The time counts from the first of a
 * series of failures, so that a long call whose connection breaks late is retried too. An error of
 * `finalCode` is passed on at once.
 */
export async function retrying<T>(
  forMs: number,
  signal: AbortSignal,
  attempt: () => Promise<T>,
  finalCode?: OffshootError['code'],
): Promise<T> {
  let deadline: number | undefined;
  for (let delayMs = FIRST_DELAY_MS; ; delayMs = Math.min(delayMs * 2, MAX_DELAY_MS)) {
    signal.throwIfAborted();
    const started = performance.now();
    try {
      return await attempt();
    } catch (error) {
      signal.throwIfAborted();
      if (!(error instanceof OffshootError && error.retryable) || error.code === finalCode)
        throw error;
      const now = performance.now();
      // Only a connection that broke starts a new series: otherwise a server that is slow to
      // fail would be retried for ever.
      const brokeLate = error.cause instanceof BrokenConnection && now - started > forMs;
      if (deadline === undefined || brokeLate) deadline = now + forMs;
      if (now >= deadline) throw error;
      await delay(Math.min(delayMs * (0.5 + Math.random() / 2), deadline - now), signal);
    }
  }
}

/** The cause of an `unavailable` error whose connection was made, and then broke. */
export class BrokenConnection extends Error {}
