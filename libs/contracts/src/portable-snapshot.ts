import * as z from 'zod';
import { snapshotManifest } from './snapshot-manifest';

/** A sandbox's snapshot whose layers are all blobs, so that any node can restore it. */
export const portableSnapshot = z.object({
  manifest: snapshotManifest,
  /** Compressed with gzip, so that that of a guest with many vCPUs still fits a message. */
  deviceState: z.base64(),
});
export type PortableSnapshot = z.infer<typeof portableSnapshot>;
