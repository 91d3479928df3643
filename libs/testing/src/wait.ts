import { setTimeout as sleep } from 'node:timers/promises';

export const TIMEOUT_SCALE = Number(process.env.OFFSHOOT_TIMEOUT_SCALE ?? 1);
const DEADLINE_MS = 90_000 * TIMEOUT_SCALE;
const STILL_MS = 1000;

/**
 * Repeats `check` until it returns without throwing, and not `false`, so that it can hold plain
 * assertions. The deadline only catches a hang.
 */
export async function waitFor<T>(check: () => Promise<T | false> | T | false): Promise<T> {
  const deadline = performance.now() + DEADLINE_MS;
  for (let delayMs = 10; ; delayMs = Math.min(2 * delayMs, 200 * TIMEOUT_SCALE)) {
    try {
      const result = await check();
      if (result !== false) return result;
      throw new Error(`this never became true: ${check.toString()}`);
    } catch (error) {
      if (performance.now() > deadline) throw error;
    }
    await sleep(delayMs);
  }
}

/** The count, once it is above zero and has stopped changing. */
export function onceStill(count: () => Promise<number> | number): Promise<number> {
  return waitFor(async () => {
    const before = await count();
    await sleep(STILL_MS);
    return before > 0 && before === (await count()) && before;
  });
}
