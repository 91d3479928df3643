import { hasCode } from '@offshoot/contracts';
import { delay, untilAborted } from '@offshoot/service';

const OUTAGE_MS = 5 * 60_000;
const FIRST_RETRY_MS = 100;
const MAX_RETRY_MS = 2000;

/** Repeats a step through an outage of the object store, Redis or snapshot-store, until an abort. */
export async function patiently<T>(signal: AbortSignal, step: () => Promise<T>): Promise<T> {
  const deadline = performance.now() + OUTAGE_MS;
  for (let delayMs = FIRST_RETRY_MS; ; delayMs = Math.min(2 * delayMs, MAX_RETRY_MS)) {
    signal.throwIfAborted();
    try {
      return await untilAborted(step(), signal);
    } catch (error) {
      if (!hasCode(error, 'unavailable') || performance.now() > deadline) throw error;
      await delay(delayMs, signal);
    }
  }
}
