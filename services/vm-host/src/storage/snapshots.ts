import { readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import {
  layersOf,
  OffshootError,
  snapshotManifest,
  type Lease,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { isTemporary, removeDurably, writeDurably } from '@offshoot/durable-fs';
import type { Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import * as z from 'zod';
import { damagedState, sha256, type Snapshot } from './device-state';
import type { Layers } from './layers';

/** An empty file beside a snapshot's says that the object store has it too. A stored format. */
const STORED_SUFFIX = '.stored';
const CACHED_STATES = 256;
/** A fork point that nobody drops, because the scheduler crashed, goes after this long unused. */
const FORK_POINT_IDLE_MS = 10 * 60_000;

/** A stored format. One file, so that one rename commits the snapshot. */
const snapshotFile = z.object({
  version: z.literal(1),
  manifest: snapshotManifest,
  deviceState: z.base64(),
});

/** The snapshots on this node. Each holds its layers until it is dropped. */
export class Snapshots {
  private readonly manifests = new Map<string, SnapshotManifest>();
  private readonly stored = new Set<string>();
  private whole = true;
  private readonly states = new LRUCache<string, Buffer>({ max: CACHED_STATES });
  private readonly forkPoints = new Map<string, { deviceState: Buffer; expiry: NodeJS.Timeout }>();

  constructor(
    private readonly dir: string,
    private readonly layers: Layers,
    private readonly log: Logger,
  ) {}

  /** Reads the stored snapshots. Returns false if any is unreadable: its layers are then unknown. */
  async load(): Promise<boolean> {
    const names = new Set(await readdir(this.dir));
    for (const name of names) {
      const path = join(this.dir, name);
      try {
        if (isTemporary(name)) await rm(path);
        else if (name.endsWith(STORED_SUFFIX)) {
          const id = name.slice(0, -STORED_SUFFIX.length);
          if (names.has(`${id}.json`)) this.stored.add(id);
          else await rm(path);
        } else {
          const { manifest } = await this.read(path);
          this.enter(manifest);
          this.layers.markSynced(layersOf(manifest));
        }
      } catch (err) {
        this.log.error(
          { err, path },
          'no layer is deleted until this snapshot is mended or removed',
        );
        this.whole = false;
      }
    }
    return this.whole;
  }

  requireAllKnown(): void {
    if (!this.whole)
      throw new OffshootError('corrupt', 'the node cannot read one of its snapshots');
  }

  all(): SnapshotManifest[] {
    return [...this.manifests.values()];
  }

  /** All but fork points. */
  oldestFirst(): SnapshotManifest[] {
    return this.all()
      .filter(({ id }) => !this.forkPoints.has(id))
      .sort((a, b) => a.createdAt.localeCompare(b.createdAt));
  }

  isStored(id: string): boolean {
    return this.stored.has(id);
  }

  async markStored(id: string): Promise<void> {
    if (!this.manifests.has(id)) return;
    this.stored.add(id);
    // Without the mark, the next process only asks the catalogue once more.
    await writeFile(this.markOf(id), '').catch(() => undefined);
    if (!this.manifests.has(id)) await rm(this.markOf(id), { force: true });
  }

  find(id: string): SnapshotManifest | undefined {
    return this.manifests.get(id);
  }

  /** The pause that ended this lease. */
  pauseOf({ sandboxId, epoch }: Lease): SnapshotManifest | undefined {
    return this.all().find(
      ({ origin }) =>
        origin.kind === 'pause' && origin.sandboxId === sandboxId && origin.epoch === epoch,
    );
  }

  /** Runs `work` with the snapshot's layers held, so that a drop meanwhile does it no harm. */
  async use<T>(id: string, work: (snapshot: Snapshot) => Promise<T> | T): Promise<T> {
    const manifest = this.manifests.get(id);
    if (!manifest) throw new OffshootError('not_found', `snapshot ${id} is not on its node`);
    return this.layers.whileHeld(layersOf(manifest), async () =>
      work({ manifest, deviceState: await this.deviceState(manifest) }),
    );
  }

  /** Once this returns, the snapshot survives a power cut; except a fork point, which is not written. */
  async keep({ manifest, deviceState }: Snapshot): Promise<void> {
    const { id } = manifest;
    if (manifest.origin.kind === 'fork') {
      const expiry = setTimeout(() => void this.drop(id), FORK_POINT_IDLE_MS).unref();
      this.forkPoints.set(id, { deviceState, expiry });
    } else {
      const layersSynced = () => this.layers.sync(layersOf(manifest));
      const file = { version: 1, manifest, deviceState: deviceState.toString('base64') };
      await writeDurably(this.pathOf(id), JSON.stringify(file), layersSynced).catch(
        async (error: unknown) => {
          // The last step syncs the folder, so the file may be in place although the write failed.
          await rm(this.pathOf(id), { force: true });
          throw error;
        },
      );
      this.states.set(id, deviceState);
    }
    this.enter(manifest);
  }

  /** Safe to repeat. The file goes before the layers, so no stored snapshot ever lacks one. */
  async drop(id: string): Promise<void> {
    const manifest = this.manifests.get(id);
    if (!manifest) return;
    clearTimeout(this.forkPoints.get(id)?.expiry);
    if (!this.forkPoints.delete(id)) await removeDurably(this.pathOf(id));
    this.states.delete(id);
    if (this.manifests.delete(id)) this.layers.release(layersOf(manifest));
    if (this.stored.delete(id)) await rm(this.markOf(id), { force: true });
  }

  private enter(manifest: SnapshotManifest): void {
    if (!this.manifests.has(manifest.id)) this.layers.hold(layersOf(manifest));
    this.manifests.set(manifest.id, manifest);
  }

  private async deviceState({ id, deviceStateSha256 }: SnapshotManifest): Promise<Buffer> {
    const forkPoint = this.forkPoints.get(id);
    forkPoint?.expiry.refresh();
    const cached = forkPoint?.deviceState ?? this.states.get(id);
    if (cached) return cached;
    const file = await this.read(this.pathOf(id)).catch((cause: unknown) => {
      if (this.manifests.has(id)) throw damagedState(id, cause);
      throw new OffshootError('not_found', `snapshot ${id} has been deleted`);
    });
    const state = Buffer.from(file.deviceState, 'base64');
    if (sha256(state) !== deviceStateSha256) throw damagedState(id);
    this.states.set(id, state);
    return state;
  }

  private async read(path: string) {
    return snapshotFile.parse(JSON.parse(await readFile(path, 'utf8')));
  }

  private markOf(id: string): string {
    return join(this.dir, `${id}${STORED_SUFFIX}`);
  }

  private pathOf(id: string): string {
    return join(this.dir, `${id}.json`);
  }
}
