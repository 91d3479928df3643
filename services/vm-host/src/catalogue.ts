import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  schedulerCalls,
  snapshotStoreCalls,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Snapshots } from './storage/snapshots';

const RETRY_MS = 1000;
const BATCH = 5000;

/** Keeps snapshot-store told of the snapshots that this node has stored. */
export class Catalogue {
  /** Snapshots that it may not know of. After a start, that is all of them. */
  private readonly doubtful: Set<string>;
  private readonly catchingUp: Repeating;

  constructor(
    private readonly bus: Bus,
    private readonly snapshots: Snapshots,
    log: Logger,
  ) {
    this.doubtful = new Set(snapshots.all().map(({ id }) => id));
    this.catchingUp = repeat('updating the catalogue', RETRY_MS, log, () => this.catchUp());
  }

  /**
   * Enters a stored snapshot. If its name is taken it is dropped. After any other failure it is
   * entered later, unless the caller drops it.
   */
  async enter(manifest: SnapshotManifest): Promise<void> {
    try {
      await this.bus.call(snapshotStoreCalls.commit, manifest);
    } catch (error) {
      if (hasCode(error, 'already_exists')) await this.snapshots.drop(manifest.id);
      else this.doubtful.add(manifest.id);
      throw error;
    }
  }

  stop(): Promise<void> {
    return this.catchingUp.stop();
  }

  private async catchUp(): Promise<void> {
    const batch = [...this.doubtful].slice(0, BATCH);
    if (batch.length === 0) return;
    for (const id of await this.bus.call(snapshotStoreCalls.missing, batch)) {
      const manifest = this.snapshots.find(id);
      if (!manifest) continue;
      // The event that would have had it discarded has passed, so it is dropped here.
      if (await this.outlivedItsSandbox(manifest)) await this.snapshots.drop(id);
      else await this.enter(manifest);
    }
    for (const id of batch) this.doubtful.delete(id);
  }

  /** A sandbox that the scheduler has never heard of is no reason to delete anything. */
  private async outlivedItsSandbox({ origin }: SnapshotManifest): Promise<boolean> {
    if (origin.kind !== 'pause') return false;
    const query = { project: origin.project, id: origin.sandboxId, verify: false };
    try {
      return (await this.bus.call(schedulerCalls.locate, query)).sandbox.state === 'deleted';
    } catch (error) {
      if (hasCode(error, 'not_found')) return false;
      throw error;
    }
  }
}
