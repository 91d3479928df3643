import { OffshootError } from '@offshoot/contracts';
import { delay } from '@offshoot/service';
import type { Response } from './transport';

const MAX_RETRIES = 5;
/** A registry that has never answered is more likely mistyped than restarting. */
const MAX_RETRIES_OF_STRANGER = 2;
const MAX_THROTTLES = 10;
const MAX_BACK_OFF_MS = 60_000;
const MAX_RETRY_AFTER_MS = 5 * 60_000;

/** A server's request to slow down. */
export class Throttled extends OffshootError {
  constructor(
    message: string,
    readonly retryAfterMs: number | undefined,
    code: 'limit_exceeded' | 'unavailable',
  ) {
    super(code, message);
  }
}

/** The error for an answer that may be different later, if it is one. */
export function passingFailure(response: Response, detail = ''): OffshootError | undefined {
  const { status, url } = response;
  if (status !== 408 && status !== 429 && status < 500) return undefined;
  const text = response.header('retry-after') ?? '';
  const afterMs = /^\d+$/.test(text) ? Number(text) * 1000 : Date.parse(text) - Date.now();
  const retryAfterMs = Number.isNaN(afterMs) ? undefined : Math.max(0, afterMs);
  const wait =
    retryAfterMs === undefined ? '' : `, and asks to wait ${Math.ceil(retryAfterMs / 1000)} s`;
  if (status === 429) {
    return new Throttled(
      `${url.host} limits the rate of requests${wait}${detail}`,
      retryAfterMs,
      'limit_exceeded',
    );
  }
  const message = `${url.host} answered with status ${status}${wait}${detail}`;
  return wait
    ? new Throttled(message, retryAfterMs, 'unavailable')
    : new OffshootError('unavailable', message);
}

/** Shared by the requests to one registry, so that all slow down when one is told to. */
export class Pace {
  hasAnswered = false;
  private resumeAtMs = 0;
  private strikes = 0;

  constructor(readonly firstDelayMs: number) {}

  get pausedForMs(): number {
    return Math.max(0, this.resumeAtMs - performance.now());
  }

  slowDown(retryAfterMs = 0): void {
    // Requests that were under way together count as one strike.
    if (this.pausedForMs === 0) this.strikes++;
    const backOffMs = Math.min(MAX_BACK_OFF_MS, this.firstDelayMs * 2 ** this.strikes);
    this.resumeAtMs = Math.max(
      this.resumeAtMs,
      performance.now() + Math.max(retryAfterMs, backOffMs),
    );
  }

  served(): void {
    if (this.pausedForMs === 0) this.strikes = 0;
  }
}

/** Who waits for a request. */
export interface Caller {
  signal: AbortSignal;
  log?: (line: string) => void;
}

/** The tries of one request. */
export class Attempts {
  private retries = 0;
  private throttles = 0;

  constructor(
    private readonly pace: Pace,
    private readonly host: string,
    private readonly caller: Caller,
  ) {}

  /** Waits out the registry's pause. Waiters wake at different times. */
  async begin(): Promise<void> {
    const { pace, caller } = this;
    caller.signal.throwIfAborted();
    while (pace.pausedForMs > 0) {
      caller.log?.(
        `${this.host} asks for fewer requests; waiting ${Math.ceil(pace.pausedForMs / 1000)} s`,
      );
      await delay(pace.pausedForMs * (1 + Math.random() / 4) + 1, caller.signal);
    }
  }

  progressed(): void {
    this.retries = this.throttles = 0;
  }

  /** Returns when another try is due, and otherwise throws `error`. */
  async failed(error: unknown): Promise<void> {
    const { pace, caller } = this;
    caller.signal.throwIfAborted();
    if (error instanceof Throttled) {
      if ((error.retryAfterMs ?? 0) > MAX_RETRY_AFTER_MS || ++this.throttles > MAX_THROTTLES)
        throw error;
      return pace.slowDown(error.retryAfterMs);
    }
    if (!(error instanceof OffshootError && error.retryable)) throw error;
    if (this.retries >= (pace.hasAnswered ? MAX_RETRIES : MAX_RETRIES_OF_STRANGER)) throw error;
    caller.log?.(`${error.message}; trying again`);
    await delay(
      pace.firstDelayMs * 2 ** this.retries++ * (0.75 + Math.random() / 2),
      caller.signal,
    );
  }
}
