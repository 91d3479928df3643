import pLimit from 'p-limit';

/**
 * Limits how much work runs at once: past a point it only slows itself. Work that takes longer than
 * `maxHoldMs` is waiting for a stuck guest, and stops holding up the rest.
 */
export function throttle(
  atOnce: number,
  maxHoldMs: number,
): <T>(work: () => Promise<T>) => Promise<T> {
  const limit = pLimit(atOnce);
  return async (work) => {
    const leave = await new Promise<() => void>((admit) => {
      void limit(() => new Promise<void>((left) => admit(left)));
    });
    const timer = setTimeout(leave, maxHoldMs);
    try {
      return await work();
    } finally {
      clearTimeout(timer);
      leave();
    }
  };
}
