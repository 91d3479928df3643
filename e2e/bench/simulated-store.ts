// Stands in for `@offshoot/object-store` in the services that the benchmark bundles.
import { appendFileSync } from 'node:fs';
import { stat } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  openObjectStore as openRealStore,
  type ObjectInfo,
  type ObjectStore,
  type Source,
  type StoreSettings,
} from '@offshoot/object-store';

export { checkObjectStore, Records, storeSettings } from '@offshoot/object-store';

export const LATENCY_MS = 20;
/** 1 Gbit/s. */
const BYTES_PER_MS = 125_000;
/** What a socket's buffer takes while its reader is busy. */
const BUFFER_BYTES = 4 * 2 ** 20;

/** Names a file that gets a line for each request, with its time, and for each piece read, with its size. */
export const READ_LOG_VARIABLE = 'SIMULATED_STORE_READ_LOG';

/**
 * A real store, made to seem far away: each request waits 20 ms, and all of a process's transfers
 * share 1 Gbit/s. No byte arrives before such a link could have carried it.
 */
export class SimulatedSlowStore implements ObjectStore {
  private linkFreeAtMs = 0;

  constructor(
    private readonly real: ObjectStore,
    private readonly readLog?: string,
  ) {}

  check(): Promise<void> {
    return this.request().then(() => this.real.check());
  }

  async put(key: string, body: Uint8Array): Promise<void> {
    await this.carry(body.length, await this.request());
    await this.real.put(key, body);
  }

  async putFile(key: string, path: string): Promise<void> {
    await this.carry((await stat(path)).size, await this.request());
    await this.real.putFile(key, path);
  }

  async putFrom(key: string, source: Source, signal?: AbortSignal): Promise<void> {
    await this.carry(source.sizeBytes, await this.request());
    await this.real.putFrom(key, source, signal);
  }

  async get(key: string): Promise<Buffer | null> {
    const [body, readyMs] = await Promise.all([this.real.get(key), this.request()]);
    if (body) await this.receive(body, readyMs);
    return body;
  }

  async read(...args: Parameters<ObjectStore['read']>): Promise<AsyncIterable<Uint8Array> | null> {
    const readyMs = await this.request();
    const pieces = await this.real.read(...args);
    return pieces && this.stream(pieces, readyMs);
  }

  size(key: string): Promise<number | null> {
    return this.request().then(() => this.real.size(key));
  }

  delete(key: string, signal?: AbortSignal): Promise<void> {
    return this.request().then(() => this.real.delete(key, signal));
  }

  list(folder: string): Promise<string[]> {
    return this.request().then(() => this.real.list(folder));
  }

  async *scan(folder: string): AsyncIterable<ObjectInfo> {
    await this.request();
    yield* this.real.scan(folder);
  }

  abortStaleUploads(olderThanMs: number): Promise<number> {
    return this.request().then(() => this.real.abortStaleUploads(olderThanMs));
  }

  /** Resolves with the time at which the answer can begin. */
  private async request(): Promise<number> {
    const readyMs = performance.now() + LATENCY_MS;
    if (this.readLog) appendFileSync(this.readLog, `request ${performance.timeOrigin + readyMs}\n`);
    await until(readyMs);
    return readyMs;
  }

  private async *stream(pieces: AsyncIterable<Uint8Array>, readyMs: number) {
    for await (const piece of pieces) {
      await this.receive(piece, Math.max(readyMs, performance.now() - BUFFER_BYTES / BYTES_PER_MS));
      yield piece;
    }
  }

  private receive({ length }: Uint8Array, fromMs: number): Promise<void> {
    if (this.readLog) appendFileSync(this.readLog, `bytes ${length}\n`);
    return this.carry(length, fromMs);
  }

  private carry(bytes: number, fromMs: number): Promise<void> {
    this.linkFreeAtMs = Math.max(this.linkFreeAtMs, fromMs) + bytes / BYTES_PER_MS;
    return until(this.linkFreeAtMs);
  }
}

/** A timer can fire early, by the time that its turn of the event loop had already taken. */
async function until(timeMs: number): Promise<void> {
  while (performance.now() < timeMs) await sleep(timeMs - performance.now());
}

export function openObjectStore(settings: StoreSettings | string): ObjectStore {
  return new SimulatedSlowStore(openRealStore(settings), process.env[READ_LOG_VARIABLE]);
}
