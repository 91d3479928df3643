import { readFileSync } from 'node:fs';
import { mkdir, open, readFile, rename, rm, unlink } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import { CRC_BYTES, trailer, unwrap } from './chunks';
import { folderOf, Ledger } from './ledger';
import { survey, USUAL_BLOCK_BYTES } from './survey';

/** 128 MiB may wait for the disk. What arrives beyond that is served, and not kept. */
const MAX_BACKLOG_CHUNKS = 1024;
const BEHIND_CHUNKS = MAX_BACKLOG_CHUNKS / 4;
/** With a broken disk, a guest that reads a chunk in pieces still fetches it once. */
const SPILLED_CHUNKS = 64;
const BATCH_CHUNKS = 8;
const WARN_EVERY_MS = 60_000;

const codeOf = (error: unknown) => (error as NodeJS.ErrnoException).code;

/**
 * The chunks that a cache holds, within a bound on disk blocks. No method fails or waits because of
 * the disk: a chunk that cannot be kept is a miss later.
 *
 * One loop makes every change. It charges for a file before writing it, and credits it only after
 * unlinking it, so the bound holds at each instant. Files are never changed in place and carry
 * their own checksum, so a crash at any step leaves a chunk whole, absent or visibly bad.
 */
export class ChunkStore {
  evictions = 0;
  private readonly ledger: Ledger;
  private readonly backlog = new Map<string, Buffer>();
  private readonly spilled = new LRUCache<string, Buffer>({ max: SPILLED_CHUNKS });
  /** Files that are still charged, but are no longer to be read. */
  private readonly condemned = new Set<string>();
  private readonly usable: boolean = true;
  private readonly waiting: (() => void)[] = [];
  /** Charged for files that wait until there is room. */
  private plannedBytes = 0;
  private working: Promise<void> | undefined;
  private delay: NodeJS.Timeout | undefined;
  private warnedAtMs = -Infinity;

  constructor(
    private readonly dir: string,
    private readonly maxBytes: number,
    private readonly writeDelayMs: number,
    private readonly log: Logger,
    /** Called when the backlog has shrunk. */
    private readonly onProgress: () => void,
  ) {
    try {
      this.ledger = survey(dir);
    } catch (err) {
      // What the folder holds is unknown, so no write could keep to the bound.
      log.error({ err, dir }, 'the cache folder is unusable: every read will be fetched');
      this.ledger = new Ledger(USUAL_BLOCK_BYTES, 0);
      this.usable = false;
    }
    this.work();
  }

  get bytes(): number {
    return this.usable ? this.ledger.bytes - this.plannedBytes : 0;
  }

  /** True while bulk work should wait for the disk. */
  get behind(): boolean {
    return this.backlog.size > BEHIND_CHUNKS;
  }

  has(key: string): boolean {
    return this.backlog.has(key) || this.spilled.has(key) || this.onDisk(key);
  }

  async get(key: string, length: number): Promise<Buffer | undefined> {
    const held = this.inMemory(key, length);
    if (held || !this.onDisk(key)) return held;
    // Whatever kept the file from being read, the chunk is a miss.
    const file = await readFile(join(this.dir, key)).catch(() => undefined);
    return file && unwrap(key, file, length);
  }

  /** As `get`, without the thread pool, whose threads may all be waiting for this very chunk. */
  getSync(key: string, length: number): Buffer | undefined {
    const held = this.inMemory(key, length);
    if (held || !this.onDisk(key)) return held;
    try {
      return unwrap(key, readFileSync(join(this.dir, key)), length);
    } catch {
      // As in `get`.
      return undefined;
    }
  }

  /** Takes the place of any earlier copy. It can be read at once, and is written later. */
  put(key: string, bytes: Buffer): void {
    this.drop(key);
    if (this.usable && this.backlog.size < MAX_BACKLOG_CHUNKS) this.backlog.set(key, bytes);
    else this.spilled.set(key, bytes);
    if (this.writeDelayMs === 0 || this.behind) this.work();
    else this.delay ??= setTimeout(() => this.work(), this.writeDelayMs);
  }

  drop(key: string): void {
    this.backlog.delete(key);
    this.spilled.delete(key);
    if (!this.ledger.has(key)) return;
    this.condemned.add(key);
    this.work();
  }

  use(key: string): void {
    this.ledger.recency.use(key, performance.now());
  }

  /** Resolves when the disk is no longer `behind`. */
  async caughtUp(): Promise<void> {
    while (this.behind) await new Promise<void>((resolve) => this.waiting.push(resolve));
  }

  /** Resolves when nothing is left to write. */
  async flush(): Promise<void> {
    this.work();
    while (this.working) await this.working;
  }

  private onDisk(key: string): boolean {
    return this.ledger.has(key) && !this.condemned.has(key);
  }

  private inMemory(key: string, length: number): Buffer | undefined {
    const bytes = this.backlog.get(key) ?? this.spilled.get(key);
    return bytes?.length === length ? bytes : undefined;
  }

  private work(): void {
    clearTimeout(this.delay);
    this.delay = undefined;
    this.working ??= (async () => {
      await this.makeRoom();
      while (this.backlog.size > 0 || this.condemned.size > 0) {
        for (const key of [...this.condemned]) {
          await this.remove(key);
          this.condemned.delete(key);
        }
        await this.writeBatch();
        for (const wake of this.waiting.splice(0)) wake();
        this.onProgress();
      }
      this.working = undefined;
    })();
  }

  private async writeBatch(): Promise<void> {
    const batch: [string, Buffer][] = [];
    for (const [key, bytes] of this.backlog) {
      if (batch.length === BATCH_CHUNKS) break;
      if (this.condemned.has(key)) continue;
      // Still charged: the old copy could not be removed.
      if (this.ledger.has(key)) this.retire(key, bytes, false);
      else batch.push([key, bytes]);
    }
    const before = this.ledger.bytes;
    for (const [key, bytes] of batch) this.ledger.add(key, bytes.length + CRC_BYTES);
    this.plannedBytes = this.ledger.bytes - before;
    await this.makeRoom();
    while (this.ledger.bytes > this.maxBytes) {
      const [key, bytes] = batch.pop() ?? [];
      if (!key || !bytes) break;
      await this.remove(key);
      this.retire(key, bytes, false);
    }
    this.plannedBytes = 0;

    const errors = await Promise.all(batch.map(([key, bytes]) => this.write(key, bytes)));
    for (const [index, [key, bytes]] of batch.entries()) {
      const error = errors[index];
      if (error) {
        this.warn(error);
        await this.remove(key, `${key}.partial`);
        // Others have filled the disk. Giving up an old chunk lets the next new one in.
        if (codeOf(error) === 'ENOSPC') await this.evict();
      } else this.ledger.recency.add(key);
      this.retire(key, bytes, !error);
    }
  }

  private retire(key: string, bytes: Buffer, written: boolean): void {
    if (this.backlog.get(key) !== bytes) return;
    this.backlog.delete(key);
    if (!written) this.spilled.set(key, bytes);
  }

  /** Resolves with the error, if there was one. */
  private async write(key: string, bytes: Buffer): Promise<unknown> {
    const path = join(this.dir, key);
    const create = () => open(`${path}.partial`, 'w', 0o600);
    try {
      const file = await create().catch(async (error: unknown) => {
        if (codeOf(error) !== 'ENOENT') throw error;
        await mkdir(dirname(path), { recursive: true, mode: 0o700 });
        return create();
      });
      const { bytesWritten } = await file
        .writev([bytes, trailer(key, bytes)])
        .finally(() => file.close());
      if (bytesWritten < bytes.length + CRC_BYTES) {
        throw Object.assign(new Error(`no space for all of ${path}`), { code: 'ENOSPC' });
      }
      await rename(`${path}.partial`, path);
      return undefined;
    } catch (error) {
      return error;
    }
  }

  private async makeRoom(): Promise<void> {
    while (this.ledger.bytes > this.maxBytes) if (!(await this.evict())) return;
  }

  private async evict(): Promise<boolean> {
    const key = this.ledger.recency.takeColdest();
    if (key === undefined || !(await this.remove(key))) return false;
    this.evictions++;
    return true;
  }

  /** A file that will not go stays charged, and is tried again in its turn. */
  private async remove(key: string, file = key): Promise<boolean> {
    if (!this.ledger.has(key)) return true;
    try {
      await unlink(join(this.dir, file));
    } catch (error) {
      if (codeOf(error) !== 'ENOENT' && codeOf(error) !== 'ENOTDIR') {
        this.warn(error);
        this.ledger.recency.add(key);
        return false;
      }
    }
    if (this.ledger.remove(key)) {
      await rm(join(this.dir, folderOf(key)), { recursive: true, force: true }).then(
        () => this.ledger.removeFolder(folderOf(key)),
        (error: unknown) => this.warn(error),
      );
    }
    return true;
  }

  private warn(err: unknown): void {
    if (performance.now() - this.warnedAtMs < WARN_EVERY_MS) return;
    this.warnedAtMs = performance.now();
    this.log.warn({ err, dir: this.dir }, 'the cache disk is failing: reads go on without it');
  }
}
