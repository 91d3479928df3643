import * as z from 'zod';
import { pack } from './blob';
import { count, digest } from './fields';
import { snapshotManifest } from './snapshot-manifest';

/** A boot snapshot whose layers are all blobs, so that any node can restore it. A stored format. */
export const sharedBoot = z.object({
  version: z.literal(1),
  manifest: snapshotManifest,
  /** The top layer of the image that was booted, by which it goes with its last template. */
  imageTop: digest.optional(),
  /** Compressed with gzip, so that the record of a guest with many vCPUs still fits a message. */
  deviceState: z.base64(),
  /** What a guest reads on its way to a first command. Without it, all is fetched on demand. */
  startup: z.object({ pack, memory: z.array(z.tuple([count, count])) }).nullable(),
});
export type SharedBoot = z.infer<typeof sharedBoot>;
