import { readdir, rename, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { makeDirDurably, syncPath } from '@offshoot/durable-fs';
import { KeyedQueue } from '@offshoot/service';

/** How long an upload stays after it was last written or asked about. */
export const KEPT_MS = 3600_000;
/** How long it stays after its job: the next image of a series often shares its layers. */
export const SPENT_KEPT_MS = 5 * 60_000;
/** What even an empty file counts for, which bounds their number too. */
export const MIN_CHARGE_BYTES = 64 * 1024;

interface Entry {
  project: string;
  sizeBytes: number;
  wantedMs: number;
  expiresMs: number;
  /** A job is done with it, and nobody has asked about it since. It goes first if room is short. */
  spent: boolean;
}

const keyOf = (project: string, digest: string) => `${project}.${digest.slice('sha256:'.length)}`;

/** The uploads that have arrived whole, and when each goes. None goes while it is pinned. */
export class Shelf {
  private readonly entries = new Map<string, Entry>();
  private readonly pins = new Map<string, number>();
  private readonly charged = new Map<string, number>();
  /** A file is added and removed in turns, so that `entries` always tells the truth. */
  private readonly turns = new KeyedQueue();

  constructor(private readonly dir: string) {}

  async load(): Promise<void> {
    await makeDirDurably(this.dir);
    for (const key of await readdir(this.dir)) {
      const { size, mtimeMs } = await stat(join(this.dir, key));
      // A job that the restart cut off must have time to pin its uploads again.
      const expiresMs = Math.max(mtimeMs + KEPT_MS, Date.now() + SPENT_KEPT_MS);
      const project = key.slice(0, key.indexOf('.'));
      this.enter(key, { project, sizeBytes: size, wantedMs: mtimeMs, expiresMs, spent: false });
    }
  }

  pathOf(project: string, digest: string): string {
    return join(this.dir, keyOf(project, digest));
  }

  sizeOf(project: string, digest: string): number | undefined {
    return this.entries.get(keyOf(project, digest))?.sizeBytes;
  }

  chargedBytes(project: string): number {
    return this.charged.get(project) ?? 0;
  }

  /** Keeps an upload for the full time from now. False if it is not here. */
  want(project: string, digest: string): boolean {
    const entry = this.entries.get(keyOf(project, digest));
    const now = Date.now();
    if (entry) Object.assign(entry, { wantedMs: now, expiresMs: now + KEPT_MS, spent: false });
    return entry !== undefined;
  }

  /** Moves a verified file in, unless its twin is here already. */
  add(project: string, digest: string, path: string, sizeBytes: number): Promise<void> {
    const key = keyOf(project, digest);
    return this.turns.run(key, async () => {
      if (this.want(project, digest)) return;
      await rename(path, join(this.dir, key));
      const now = Date.now();
      this.enter(key, {
        project,
        sizeBytes,
        wantedMs: now,
        expiresMs: now + KEPT_MS,
        spent: false,
      });
      await syncPath(this.dir);
    });
  }

  /** Returns the function that takes the pin out. */
  pin(project: string, digest: string): () => Promise<void> {
    const key = keyOf(project, digest);
    this.pins.set(key, (this.pins.get(key) ?? 0) + 1);
    return () => {
      const left = (this.pins.get(key) ?? 1) - 1;
      if (left > 0) this.pins.set(key, left);
      else this.pins.delete(key);
      return this.removeIf(key, isExpired);
    };
  }

  /** Cuts an upload's stay to `keptMs`, unless somebody has asked about it after `sinceMs`. */
  spend(project: string, digest: string, sinceMs: number, keptMs: number): void {
    const entry = this.entries.get(keyOf(project, digest));
    if (!entry || entry.wantedMs > sinceMs) return;
    entry.spent = true;
    entry.expiresMs = Math.min(entry.expiresMs, Date.now() + keptMs);
  }

  /** Removes a project's spent uploads, in order of arrival, until there is `enough` room. */
  async makeRoom(project: string, enough: () => boolean): Promise<void> {
    for (const [key, entry] of this.entries) {
      if (enough()) return;
      if (entry.project === project && entry.spent) await this.removeIf(key, ({ spent }) => spent);
    }
  }

  async sweep(): Promise<void> {
    for (const [key, entry] of this.entries) {
      if (isExpired(entry)) await this.removeIf(key, isExpired);
    }
  }

  private enter(key: string, entry: Entry): void {
    this.entries.set(key, entry);
    this.charge(entry, 1);
  }

  private charge({ project, sizeBytes }: Entry, sign: 1 | -1): void {
    const bytes = sign * Math.max(sizeBytes, MIN_CHARGE_BYTES);
    this.charged.set(project, this.chargedBytes(project) + bytes);
  }

  private removeIf(key: string, isDue: (entry: Entry) => boolean): Promise<void> {
    return this.turns.run(key, async () => {
      const entry = this.entries.get(key);
      if (!entry || this.pins.has(key) || !isDue(entry)) return;
      this.entries.delete(key);
      this.charge(entry, -1);
      await rm(join(this.dir, key), { force: true });
    });
  }
}

const isExpired = ({ expiresMs }: Entry) => expiresMs <= Date.now();
