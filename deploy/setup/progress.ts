const HEARTBEAT_MS = 30_000;

/** Progress goes to stderr: stdout belongs to the command that set-up precedes. */
export function say(message: string): void {
  process.stderr.write(`set-up: ${message}\n`);
}

/** Runs a step, and reports its start, its end, and that it is still alive. */
export async function withProgress<T>(
  title: string,
  work: () => Promise<T>,
  { quietMs = 0 } = {},
): Promise<T> {
  const startedMs = performance.now();
  const elapsed = () => `${Math.round((performance.now() - startedMs) / 1000)} s`;
  let announced = false;
  const announcement = setTimeout(() => {
    announced = true;
    say(`${title} ...`);
  }, quietMs);
  const heartbeat = setInterval(() => say(`${title}: still going, ${elapsed()}`), HEARTBEAT_MS);
  try {
    const result = await work();
    if (announced) say(`${title}: done in ${elapsed()}`);
    return result;
  } catch (cause) {
    throw new Error(`${title} failed: ${(cause as Error).message}`, { cause });
  } finally {
    clearTimeout(announcement);
    clearInterval(heartbeat);
  }
}

/** A step that is usually a quick check is announced only once it proves to have work. */
export const QUIET = { quietMs: 2000 };
