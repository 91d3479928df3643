import { OffshootError, snapshotManifest, type SnapshotManifest } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { KeyedQueue } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { z } from 'zod';
import { Records } from './records';

const DELETION_KEPT_MS = 24 * 3600_000;

/** A stored format: one object for each snapshot. A name lives in its snapshot's manifest. */
const catalogueEntry = z.object({
  version: z.literal(1),
  manifest: snapshotManifest,
  /** Out of use, and listed only until its node has deleted it. */
  discarded: z.boolean(),
  /** A user's deletion, which is remembered for as long as it can be retried. */
  deletion: z.object({ operationId: z.string(), at: z.string() }).optional(),
});
type Entry = z.infer<typeof catalogueEntry>;

const nameKey = (project: string, name: string) => `${project}/${name}`;
const nameKeyOf = ({ origin }: SnapshotManifest) =>
  origin.kind === 'named' ? nameKey(origin.project, origin.name) : undefined;

/** Every stored snapshot of the cluster: in the object store, and indexed in memory. */
export class Catalogue {
  private readonly entries = new Map<string, Entry>();
  private readonly idsByName = new Map<string, string>();
  private readonly pausesBySandbox = new Map<string, Set<SnapshotManifest>>();
  private readonly discardedIds = new Set<string>();
  private readonly deletions = new Map<string, Entry>();
  private readonly turns = new KeyedQueue();

  private constructor(private readonly records: Records<typeof catalogueEntry>) {}

  /** An entry that cannot be read is left alone, and its node enters that snapshot again. */
  static async open(store: ObjectStore, log: Pick<Logger, 'error'>): Promise<Catalogue> {
    const records = new Records(store, 'catalogue', catalogueEntry, log);
    const catalogue = new Catalogue(records);
    for (const entry of await records.all()) catalogue.index(entry);
    return catalogue;
  }

  knows(id: string): boolean {
    return this.entries.has(id);
  }

  /** A project's named snapshot, by its name or else by its id. */
  findNamed(project: string, nameOrId: string): SnapshotManifest | undefined {
    const entry = this.entries.get(this.idsByName.get(nameKey(project, nameOrId)) ?? nameOrId);
    const origin = entry?.discarded === false ? entry.manifest.origin : undefined;
    return origin?.kind === 'named' && origin.project === project ? entry?.manifest : undefined;
  }

  named(project: string): SnapshotManifest[] {
    return [...this.idsByName.values()].flatMap((id) => this.findNamed(project, id) ?? []);
  }

  pausesOf(sandboxId: string): SnapshotManifest[] {
    return [...(this.pausesBySandbox.get(sandboxId) ?? [])];
  }

  discarded(): SnapshotManifest[] {
    return [...this.discardedIds].flatMap((id) => this.entries.get(id)?.manifest ?? []);
  }

  /** Safe to repeat. A name goes to the first snapshot that asks for it. */
  commit(manifest: SnapshotManifest): Promise<void> {
    const name = nameKeyOf(manifest);
    return this.turns.run(name ?? manifest.id, async () => {
      if (this.entries.has(manifest.id)) return;
      if (manifest.origin.kind === 'named' && this.idsByName.has(name ?? '')) {
        throw new OffshootError(
          'already_exists',
          `there is already a template "${manifest.origin.name}"`,
        );
      }
      await this.write({ version: 1, manifest, discarded: false });
    });
  }

  /** Safe to repeat. The name is free at once. */
  async discard(id: string, operationId?: string): Promise<void> {
    const manifest = this.entries.get(id)?.manifest;
    if (!manifest) return;
    await this.turns.run(nameKeyOf(manifest) ?? id, async () => {
      if (this.entries.get(id)?.discarded !== false) return;
      const deletion = operationId ? { operationId, at: new Date().toISOString() } : undefined;
      await this.write({ version: 1, manifest, discarded: true, deletion });
    });
  }

  /** What this operation deleted, if it is a retry. */
  deletedBy(operationId: string): SnapshotManifest | undefined {
    return this.deletions.get(operationId)?.manifest;
  }

  /** Notes that a discarded snapshot's node no longer has it. */
  async collected(id: string): Promise<void> {
    if (!this.entries.get(id)?.deletion) await this.forget(id);
    this.discardedIds.delete(id);
  }

  async forgetOldDeletions(now: Date): Promise<void> {
    for (const [operationId, { manifest, deletion }] of this.deletions) {
      const old = deletion && now.getTime() - Date.parse(deletion.at) > DELETION_KEPT_MS;
      if (!old || this.discardedIds.has(manifest.id)) continue;
      await this.forget(manifest.id);
      this.deletions.delete(operationId);
    }
  }

  private async forget(id: string): Promise<void> {
    await this.records.delete(id);
    this.entries.delete(id);
  }

  private async write(entry: Entry): Promise<void> {
    await this.records.put(entry.manifest.id, entry);
    this.index(entry);
  }

  private index(entry: Entry): void {
    const { manifest, discarded } = entry;
    const { id, origin } = manifest;
    this.entries.set(id, entry);
    if (discarded) this.discardedIds.add(id);
    if (entry.deletion) this.deletions.set(entry.deletion.operationId, entry);

    const name = nameKeyOf(manifest);
    if (name !== undefined && !discarded) this.idsByName.set(name, id);
    else if (name !== undefined && this.idsByName.get(name) === id) this.idsByName.delete(name);

    if (origin.kind !== 'pause') return;
    const pauses = this.pausesBySandbox.get(origin.sandboxId) ?? new Set();
    if (discarded) pauses.delete(manifest);
    else pauses.add(manifest);
    if (pauses.size > 0) this.pausesBySandbox.set(origin.sandboxId, pauses);
    else this.pausesBySandbox.delete(origin.sandboxId);
  }
}
