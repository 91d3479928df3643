import { availableParallelism } from 'node:os';
import pLimit from 'p-limit';

/** Work that takes longer is waiting for a stuck guest, and must not hold up the others. */
const MAX_HOLD_MS = 5000;

/** Limits how many restores and pauses run at once: past a point they only slow each other. */
export function throttle(): <T>(work: () => Promise<T>) => Promise<T> {
  const limit = pLimit(Math.max(16, 2 * availableParallelism()));
  return async (work) => {
    const leave = await new Promise<() => void>((admit) => {
      void limit(() => new Promise<void>((left) => admit(left)));
    });
    const timer = setTimeout(leave, MAX_HOLD_MS);
    try {
      return await work();
    } finally {
      clearTimeout(timer);
      leave();
    }
  };
}
