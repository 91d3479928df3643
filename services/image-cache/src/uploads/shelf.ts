import { readdir, rename, rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { hasCode, OffshootError, randomId } from '@offshoot/contracts';
import { makeDirDurably } from '@offshoot/durable-fs';
import type { ObjectStore } from '@offshoot/object-store';
import { KeyedQueue } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { gathered } from '../gathered';
import { patiently } from '../patience';
import { Arrival } from './arrival';
import type { Removed, UploadLedger } from './ledger';

const OBJECTS = 'uploads/v1';
/** An object with no entry may be one that is about to get it. */
const ORPHAN_AGE_MS = 12 * 3600_000;

const nameOf = (project: string, digest: string) => `${project}.${digest.slice('sha256:'.length)}`;

export function parseName(name: string) {
  const [project = '', hex = ''] = name.split('.');
  return { project, digest: `sha256:${hex}` };
}

export const absent = (digest: string) =>
  new OffshootError('not_found', `there is no upload ${digest}: it was never sent, or has expired`);

export interface ShelfParts {
  store: ObjectStore;
  ledger: UploadLedger;
  /** Ends every wait for the object store or Redis. */
  stopped: AbortSignal;
  log: Logger;
}

/** The uploads that have arrived whole. Each is in the object store, and copied to where it is used. */
export class Shelf {
  private readonly copies = new Set<string>();
  private readonly readers = new Map<string, number>();
  /** Copies that go once their last reader has. */
  private readonly doomed = new Set<string>();
  /** A copy is added and removed in turns, so that `copies` always tells the truth. */
  private readonly turns = new KeyedQueue();

  constructor(
    private readonly dir: string,
    private readonly arrivalsDir: string,
    private readonly parts: ShelfParts,
  ) {}

  async load(): Promise<void> {
    await makeDirDurably(this.dir);
    for (const name of await readdir(this.dir)) this.copies.add(name);
  }

  /** Stores a verified arrival, unless its twin is there already, and keeps its file as the copy. */
  async add(arrival: Arrival): Promise<void> {
    const { store, ledger, stopped } = this.parts;
    const { project, digest, path, receivedBytes: sizeBytes } = arrival;
    const name = nameOf(project, digest);
    if ((await ledger.want(project, [digest]))[0]) return;
    const object = `${name}.${randomId()}`;
    await patiently(stopped, () => store.putFile(`${OBJECTS}/${object}`, path));
    const entry = await patiently(stopped, () =>
      ledger.add(project, digest, { sizeBytes, object }, arrival.name),
    );
    if (entry.object !== object) await this.deleteObject(object);
    await this.turns.run(name, () => this.moveIn(name, path));
  }

  /** Fails with `not_found`. The file stays until `work` has ended. */
  async use<T>(project: string, digest: string, work: (path: string) => Promise<T>): Promise<T> {
    const name = nameOf(project, digest);
    this.readers.set(name, (this.readers.get(name) ?? 0) + 1);
    try {
      await this.turns.run(name, async () => {
        if (!this.copies.has(name))
          await patiently(this.parts.stopped, () => this.fetch(project, digest));
      });
      return await work(join(this.dir, name));
    } finally {
      const left = (this.readers.get(name) ?? 1) - 1;
      if (left > 0) this.readers.set(name, left);
      else this.readers.delete(name);
      if (this.doomed.has(name)) await this.removeCopy(name);
    }
  }

  async discard(removed: Removed[]): Promise<void> {
    for (const { project, digest, object } of removed) {
      await this.removeCopy(nameOf(project, digest));
      await this.deleteObject(object);
    }
  }

  /** Removes the copies of what other replicas have discarded. */
  async removeStaleCopies(): Promise<void> {
    await Promise.all(
      [...this.copies].map(async (name) => {
        const { project, digest } = parseName(name);
        const [entry] = await this.parts.ledger.find(project, [digest]);
        if (!entry) await this.removeCopy(name);
      }),
    );
  }

  /** Removes the objects that a crash or an outage left with no entry. */
  async removeOrphans(): Promise<void> {
    const { store, ledger } = this.parts;
    for await (const { key, modifiedAt } of store.scan(OBJECTS)) {
      if (Date.now() - modifiedAt.getTime() < ORPHAN_AGE_MS) continue;
      const { project, digest } = parseName(basename(key));
      const [entry] = await ledger.find(project, [digest]);
      if (entry?.object !== basename(key)) await store.delete(key);
    }
  }

  private async fetch(project: string, digest: string): Promise<void> {
    const { store, ledger, stopped } = this.parts;
    const [entry] = await ledger.find(project, [digest]);
    if (!entry) throw absent(digest);
    const { object, sizeBytes } = entry;
    const copy = new Arrival(this.arrivalsDir, project, digest);
    try {
      const pieces =
        sizeBytes > 0 ? await store.read(`${OBJECTS}/${object}`, 0, sizeBytes, stopped) : [];
      for await (const bytes of gathered(pieces ?? [])) await copy.append(bytes);
      await copy.verify();
      await this.moveIn(nameOf(project, digest), copy.path);
    } catch (cause) {
      if (!hasCode(cause, 'invalid_request', 'corrupt')) throw cause;
      await ledger.forget(project, digest, entry);
      await this.deleteObject(object);
      throw new OffshootError(
        'corrupt',
        `the upload ${digest} was damaged in the object store: send it again`,
        { cause },
      );
    } finally {
      await copy.remove();
    }
  }

  private async moveIn(name: string, path: string): Promise<void> {
    await rename(path, join(this.dir, name));
    this.copies.add(name);
    this.doomed.delete(name);
  }

  private removeCopy(name: string): Promise<void> {
    return this.turns.run(name, async () => {
      if (this.readers.has(name)) return void this.doomed.add(name);
      this.doomed.delete(name);
      this.copies.delete(name);
      await rm(join(this.dir, name), { force: true });
    });
  }

  /** What is left is an orphan, which goes later. */
  private deleteObject(object: string): Promise<void> {
    return this.parts.store
      .delete(`${OBJECTS}/${object}`)
      .catch((err: unknown) => this.parts.log.warn({ err }, 'an upload cannot be removed yet'));
  }
}
