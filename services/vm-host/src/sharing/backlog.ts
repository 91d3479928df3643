import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';
import { detached, type Logger } from '@offshoot/telemetry';

const PARALLEL = 3;
/** Work that somebody waits for does not queue behind the rest. */
const PARALLEL_AWAITED = 16;
const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 5000;
/** After a failure that time is unlikely to mend. */
const HOPELESS_RETRY_MS = 60_000;
const POLL_MS = 20;

export interface Chore {
  run(): Promise<void>;
  /** False holds it back, unless somebody waits for it. */
  ready?(): boolean;
}

interface Entry extends Chore {
  running: boolean;
  failures: number;
  error?: OffshootError;
  isPutOff: boolean;
  waiters: Set<(error?: OffshootError) => void>;
}

/** Chores that are tried, oldest first and a few at a time, until they work. */
export class Backlog {
  private readonly entries = new Map<string, Entry>();
  private readonly awaited = new Set<string>();
  private running = 0;
  private stopped = false;
  private lastLogged = '';

  constructor(private readonly log: Pick<Logger, 'warn'>) {}

  get size(): number {
    return this.entries.size;
  }

  /** Does nothing if the chore is listed already. */
  add(name: string, chore: Chore, afterMs = 0): void {
    if (this.entries.has(name)) return;
    const entry: Entry = {
      ...chore,
      running: false,
      failures: 0,
      isPutOff: false,
      waiters: new Set(),
    };
    this.entries.set(name, entry);
    if (afterMs > 0) this.putOff(entry, afterMs);
    else this.dispatch();
  }

  /** Hurries a chore. Rejects if it fails for a lasting reason, or is not done in time. */
  wait(name: string, waitMs: number): Promise<void> {
    const entry = this.entries.get(name);
    if (!entry) return Promise.resolve();
    return new Promise((resolve, reject) => {
      const end = (error?: OffshootError) => {
        clearTimeout(timer);
        entry.waiters.delete(end);
        if (entry.waiters.size === 0) this.awaited.delete(name);
        if (error) reject(error);
        else resolve();
      };
      const timer = setTimeout(() => end(unfinished(entry.error)), waitMs);
      entry.waiters.add(end);
      entry.isPutOff = false;
      this.awaited.add(name);
      this.dispatch();
    });
  }

  /** Waits for them all. Unless `patiently`, it gives up once all that remain have failed. */
  async emptied(waitMs: number, patiently: boolean): Promise<void> {
    const deadlineMs = performance.now() + waitMs;
    while (this.entries.size > 0) {
      const entries = [...this.entries.values()];
      const hopeless = !patiently && entries.every((e) => e.error ?? e.ready?.() === false);
      if (hopeless || performance.now() > deadlineMs) {
        throw unfinished(entries.find(({ error }) => error)?.error);
      }
      await sleep(POLL_MS + entries.length / 10);
    }
  }

  /** Starts no more. */
  stop(): void {
    this.stopped = true;
  }

  private dispatch(): void {
    for (const [names, limit] of [
      [this.awaited, PARALLEL_AWAITED],
      [this.entries.keys(), PARALLEL],
    ] as const) {
      for (const name of names) {
        if (this.stopped || this.running >= limit) break;
        const entry = this.entries.get(name);
        if (!entry || entry.running || entry.isPutOff) continue;
        if (entry.waiters.size === 0 && entry.ready?.() === false) continue;
        void detached(() => this.attempt(name, entry));
      }
    }
  }

  private async attempt(name: string, entry: Entry): Promise<void> {
    entry.running = true;
    this.running++;
    try {
      await entry.run();
      this.entries.delete(name);
      this.lastLogged = '';
      for (const end of entry.waiters) end();
    } catch (thrown) {
      this.failed(name, entry, OffshootError.from(thrown));
    }
    entry.running = false;
    this.running--;
    this.dispatch();
  }

  private putOff(entry: Entry, forMs: number): void {
    entry.isPutOff = true;
    setTimeout(() => {
      entry.isPutOff = false;
      this.dispatch();
    }, forMs).unref();
  }

  private failed(name: string, entry: Entry, error: OffshootError): void {
    if (error.message !== this.lastLogged) this.log.warn({ err: error }, `${name} will be retried`);
    this.lastLogged = error.message;
    entry.error = error;
    const passing = error.retryable || error.code === 'no_space';
    const backOffMs = Math.min(LONGEST_RETRY_MS, FIRST_RETRY_MS * 2 ** entry.failures++);
    const retryMs = passing ? backOffMs : HOPELESS_RETRY_MS;
    this.putOff(entry, retryMs);
    if (!error.retryable) for (const end of entry.waiters) end(error);
  }
}

const unfinished = (cause?: OffshootError) =>
  new OffshootError('unavailable', `the upload has not ended${cause ? `: ${cause.message}` : ''}`);
