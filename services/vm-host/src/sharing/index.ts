import { join } from 'node:path';
import { BLOB_ROUTE, BlobClient, sendRange } from '@offshoot/blob-cache';
import {
  imageCacheCalls,
  OffshootError,
  vmHostCalls,
  type LayerRef,
  type SharedBoot,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { repeat, requireClusterToken } from '@offshoot/service';
import { gauge } from '@offshoot/telemetry';
import { explaining } from '../failures';
import type { Context, OpenHost } from '../open-host';
import { blobsAmong } from '../storage/layers';
import { diskSpace, evict } from './eviction';
import { Exporter } from './exporter';
import { Loans } from './loans';
import { prefetch } from './prefetch';
import { Sources } from './sources';
import { Staging } from './staging';
import { Uploader } from './uploader';

/** After this long, a read turns from a lender to the object store, or back. */
const BRIEF_OUTAGE_MS = 2000;
const UPKEEP_MS = 2000;
const HOLDINGS_PAGE = 10_000;
/** A node that stops may never return, so it gives its uploads this long. */
const LAST_UPLOADS_MS = 60_000;

/** Where a node's blobs come from. */
export interface BlobPlaces {
  client: BlobClient;
  staging: Staging;
  loans: Loans;
}

export interface Sharing {
  sources: Sources;
  uploader: Uploader;
  loans: Loans;
  /** Gives a stack as blobs, once the object store has them. The caller holds its layers. */
  publish(stack: LayerRef[]): Promise<LayerRef[]>;
  /** Deletes the node's copy of a snapshot. Safe to repeat. */
  drop(snapshotId: string): Promise<void>;
  /** What the heartbeat says of it. */
  status(): { pendingUploads: number; diskAvailableMib: number | null };
  /** Finishes the uploads, as far as the object store lets it. */
  drain(): Promise<void>;
  stop(): Promise<void>;
}

export async function openBlobPlaces(
  { settings, bus }: Context,
  nodeDir: string,
): Promise<BlobPlaces> {
  const { OFFSHOOT_CLUSTER_TOKEN: clusterToken, OFFSHOOT_TIMEOUT_SCALE: timeoutScale } = settings;
  const locate = async () => (await bus.call(imageCacheCalls.locate, {})).replicas;
  const brief = { clusterToken, timeoutScale, outageMs: BRIEF_OUTAGE_MS };
  const client = new BlobClient({ locate, clusterToken, timeoutScale });
  const asker = new BlobClient({ ...brief, locate });
  const lenders = new Map<string, BlobClient>();
  const lender = (nodeId: string) => {
    const locate = async () => (await bus.call(vmHostCalls.locate, {}, nodeId)).url;
    const found =
      lenders.get(nodeId) ?? new BlobClient({ ...brief, locate, name: `node ${nodeId}` });
    lenders.set(nodeId, found);
    return found;
  };
  const staging = await Staging.open(join(nodeDir, 'staged'));
  const loans = await Loans.open(join(nodeDir, 'loans'), {
    staging,
    lender,
    timeoutScale,
    store: client.origin,
    storeHas: (blob) => asker.has(blob),
  });
  return { client, staging, loans };
}

/**
 * Serves what lets snapshots leave this node and come to it. Call it once every guest that the node
 * runs holds its layers.
 */
export function serveSharing(
  { settings, bus, app, url, log }: Context,
  { host, assets, snapshots, cache, places }: OpenHost,
  findBoot: (key: string) => Promise<SharedBoot | null>,
): Sharing {
  const { nodeId, layers, blockd, memoryExports } = host;
  const { staging, loans } = places;
  const nodeDir = settings.OFFSHOOT_NODE_DIR;
  const drop = async (snapshotId: string) => {
    const manifest = snapshots.find(snapshotId);
    await snapshots.drop(snapshotId);
    if (manifest) await memoryExports.forget(manifest);
  };
  const exporter = new Exporter({ layers, staging, loans, blockd: assets.blockd });
  const common = { bus, layers, snapshots, drop, log };
  const uploader = new Uploader({ ...common, url, nodeDir, staging, exporter });
  const { workingSets } = memoryExports;
  const fetchAhead = (manifest: SnapshotManifest) =>
    prefetch({ cache, blockd, layers, workingSets, findBoot }, manifest);
  const sources = new Sources({ ...common, nodeId, cache, loans, prefetch: fetchAhead });

  bus.serve(vmHostCalls.locate, () => ({ url }), nodeId);
  bus.serveAction(vmHostCalls.drop, ({ snapshotId }) => drop(snapshotId), nodeId);
  bus.serve(
    vmHostCalls.export,
    async ({ snapshotId }) => {
      const { snapshot, staged } = await snapshots
        .use(snapshotId, (local) => exporter.export(local))
        .catch(explaining('the export', nodeDir));
      return { snapshot, staged: staged.map(({ digest }) => digest) };
    },
    nodeId,
  );
  bus.serveAction(
    vmHostCalls.awaitUpload,
    ({ snapshotId, waitMs }) =>
      snapshotId ? uploader.wait(snapshotId, waitMs) : uploader.backlog.emptied(waitMs, true),
    nodeId,
  );
  bus.serve(
    vmHostCalls.holdings,
    ({ withinMs, after = '' }) => {
      snapshots.requireAllKnown();
      const rest = [...new Set([...layers.blobs.within(withinMs), ...staging.digests()])]
        .filter((digest) => digest > after)
        .sort();
      return { digests: rest.slice(0, HOLDINGS_PAGE), more: rest.length > HOLDINGS_PAGE };
    },
    nodeId,
  );
  app.get(BLOB_ROUTE, requireClusterToken(settings.OFFSHOOT_CLUSTER_TOKEN), (request, response) =>
    sendRange(
      async function* (blob, offset, length) {
        const pieces = await staging.read(blob, offset, length);
        if (!pieces) throw new OffshootError('not_found', `${blob.digest} is not staged here`);
        yield* pieces;
      },
      request,
      response,
    ),
  );

  let diskAvailableMib: number | null = null;
  const space = async () => {
    const found = await diskSpace(nodeDir);
    diskAvailableMib = found.availableMib;
    return found;
  };
  const upkeep = repeat('making room on the disk', UPKEEP_MS, log, async () => {
    await loans.sweep((digest) => layers.blobs.has(digest));
    const reservedMib = settings.OFFSHOOT_RESERVED_DISK_MIB;
    await evict({ layers, snapshots, drop, space, reservedMib });
  });
  const { backlog } = uploader;
  gauge('offshoot.upload.pending', 'Snapshots and layers to upload', () => backlog.size);

  return {
    sources,
    uploader,
    loans,
    drop,
    async publish(stack) {
      const blobs = await exporter.stack(stack);
      await Promise.all(blobsAmong(blobs).map((blob) => uploader.send(blob)));
      return blobs;
    },
    status: () => ({ pendingUploads: backlog.size, diskAvailableMib }),
    drain: () =>
      backlog
        .emptied(LAST_UPLOADS_MS * host.timeoutScale, false)
        .catch((err: unknown) => log.warn({ err }, 'uploads go on when this node returns')),
    stop() {
      backlog.stop();
      return upkeep.stop();
    },
  };
}
