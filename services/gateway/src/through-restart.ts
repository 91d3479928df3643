import { untilAvailable } from '@offshoot/service';

/** Enough for a supervisor to restart a crashed service. */
const RESTART_MS = 15_000;

/** `call` must be safe to repeat. */
export const throughRestart = <T>(timeoutScale: number, call: () => Promise<T>): Promise<T> =>
  untilAvailable(RESTART_MS * timeoutScale, call);
