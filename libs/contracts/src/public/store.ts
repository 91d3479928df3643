import * as z from 'zod';
import { count, timestamp } from '../fields';
import { reads } from './operation';

const amount = z.object({ count, bytes: count });

const collectionRound = z.object({
  at: timestamp,
  /** What the store had afterwards. The condemned are among them. */
  blobs: amount,
  /** Needed by nothing, and waiting out the grace period. */
  condemned: amount,
  deleted: amount,
  expiredBoots: count,
  abortedUploads: count,
});
export type CollectionRound = z.infer<typeof collectionRound>;

export const storeStatus = z.object({
  /** A pending snapshot is only on its node so far. */
  snapshots: z.object({ stored: count, pending: count }),
  /** Names of images, in all projects. */
  images: count,
  boots: count,
  /** Sandboxes to review, discarded snapshots' objects to erase, and nodes' copies to drop. */
  backlog: z.object({ reviews: count, erasures: count, drops: count }),
  graceMs: count,
  collectEveryMs: count,
  /** When the index was last built from the object store. */
  indexedAt: timestamp,
  /** The last one that ran to its end. */
  lastRound: collectionRound.nullable(),
  /** Why the latest round may have kept blobs that nothing needs. */
  blocked: z.array(z.string()),
  /** The keys of up to 100 objects that are damaged, or of a newer format. */
  unreadable: z.array(z.string()),
});
export type StoreStatus = z.infer<typeof storeStatus>;

export const storeApi = {
  'store.status': reads('snapshot-store', z.strictObject({}), storeStatus),
  /** Runs a round of the collector now. It shortens no grace period, so it is safe to repeat. */
  'store.collect': reads('snapshot-store', z.strictObject({}), storeStatus),
};
