import type { BlobCache } from '@offshoot/blob-cache';
import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  layersOf,
  OffshootError,
  snapshotStoreCalls,
  vmHostCalls,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { annotate, inSpan, type Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import { isDamage } from '../failures';
import { withCacheCounts } from '../storage/cache-counts';
import { unpacked, type Snapshot } from '../storage/device-state';
import { blobsAmong, type Layers } from '../storage/layers';
import type { Snapshots } from '../storage/snapshots';
import type { Loans } from './loans';

const STORED_KEPT = 256;

interface Found {
  snapshot: Snapshot;
  /** The blobs that only its origin may have. */
  staged: string[];
}

export interface SourceParts {
  bus: Pick<Bus, 'call'>;
  nodeId: string;
  cache: Pick<BlobCache, 'tallies'>;
  layers: Layers;
  snapshots: Snapshots;
  loans: Loans;
  /** Begins to fetch what a restore will read. Never fails. */
  prefetch(manifest: SnapshotManifest): Promise<void>;
  /** Deletes the node's copy of a snapshot. */
  drop(snapshotId: string): Promise<void>;
  log: Logger;
}

/** Finds a snapshot wherever it is: on this node, in the object store, or on the node that made it. */
export class Sources {
  private readonly stored = new LRUCache<string, Snapshot>({
    max: STORED_KEPT,
    ignoreFetchAbort: true,
    fetchMethod: async (snapshotId) => {
      const found = await this.parts.bus.call(snapshotStoreCalls.fetch, { snapshotId });
      return found ? unpacked(found) : undefined;
    },
  });

  constructor(private readonly parts: SourceParts) {}

  /** Runs `work` with the snapshot's layers held and readable. */
  async use<T>(
    { snapshotId, originId }: { snapshotId: string; originId?: string },
    work: (snapshot: Snapshot) => Promise<T>,
  ): Promise<T> {
    const { snapshots, log } = this.parts;
    if (snapshots.find(snapshotId)) {
      try {
        return await snapshots.use(snapshotId, work);
      } catch (err) {
        if (!isDamage(err) || !snapshots.isStored(snapshotId)) throw err;
        log.warn({ err, snapshotId }, "the node's copy is damaged, so the stored one is used");
        const restored = await this.useRemote(snapshotId, undefined, work);
        await this.parts.drop(snapshotId);
        return restored;
      }
    }
    return this.useRemote(snapshotId, originId, work);
  }

  private async useRemote<T>(
    snapshotId: string,
    originId: string | undefined,
    work: (snapshot: Snapshot) => Promise<T>,
  ): Promise<T> {
    const { layers, loans } = this.parts;
    const { snapshot, staged } = await inSpan('find snapshot', () =>
      this.find(snapshotId, originId),
    );
    const all = layersOf(snapshot.manifest);
    return layers.whileHeld(all, async () => {
      const lent = blobsAmong(all).filter(({ digest }) => staged.includes(digest));
      if (originId) await Promise.all(lent.map((blob) => loans.borrow(blob, originId)));
      return withCacheCounts(this.parts.cache, snapshot.manifest, async () => {
        await this.parts.prefetch(snapshot.manifest);
        return work(snapshot);
      });
    });
  }

  private async find(snapshotId: string, originId: string | undefined): Promise<Found> {
    const { bus, nodeId } = this.parts;
    const fromStore = async (): Promise<Found> => {
      const snapshot = await this.stored.fetch(snapshotId);
      if (!snapshot) {
        const message = `snapshot ${snapshotId} is neither on its node nor in the object store`;
        throw new OffshootError('not_found', message);
      }
      annotate({ 'offshoot.snapshot.source': 'store' });
      return { snapshot, staged: [] };
    };
    try {
      return await fromStore();
    } catch (ofStore) {
      if (originId === undefined || originId === nodeId) throw ofStore;
      try {
        const { snapshot, staged } = await bus.call(vmHostCalls.export, { snapshotId }, originId);
        annotate({ 'offshoot.snapshot.source': originId });
        return { snapshot: unpacked(snapshot), staged };
      } catch (ofOrigin) {
        // The upload may have ended meanwhile.
        return fromStore().catch((again: unknown) => {
          throw hasCode(again, 'not_found') ? ofOrigin : again;
        });
      }
    }
  }
}
