import { setTimeout as sleep } from 'node:timers/promises';

const POLL_MS = 20;
const MAX_SCALE = 1000;

/** A deadline, stretched by `OFFSHOOT_TIMEOUT_SCALE` for very slow machines. */
export function scaled(ms: number): number {
  const scale = Number(process.env.OFFSHOOT_TIMEOUT_SCALE?.trim() || 1);
  if (!(scale >= 1 && scale <= MAX_SCALE)) {
    throw new Error(`OFFSHOOT_TIMEOUT_SCALE must be a number from 1 to ${MAX_SCALE}`);
  }
  return Math.round(ms * scale);
}

/** Polls a condition. False if the deadline came first. */
export async function waitUntil(
  condition: () => boolean | Promise<boolean>,
  deadlineMs: number,
  pollMs = POLL_MS,
): Promise<boolean> {
  const deadline = performance.now() + deadlineMs;
  while (!(await condition())) {
    if (performance.now() > deadline) return false;
    await sleep(pollMs);
  }
  return true;
}
