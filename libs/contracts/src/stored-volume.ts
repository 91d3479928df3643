import * as z from 'zod';
import { count, timestamp, token } from './fields';
import { layerRef } from './snapshot-manifest';

/** Orders the states of a volume that one writer had. */
export const writerStamp = z.object({ sandboxId: token, epoch: count, at: timestamp });

/** A stored format. */
export const storedVolume = z.object({
  id: token,
  project: token,
  name: z.string(),
  sizeBytes: count,
  /** All are blobs. Lowest first. */
  layers: z.array(layerRef),
  /** Rises with each writer that saves it. At 0 it is blank. */
  generation: count,
  saved: writerStamp.nullable(),
  createdAt: timestamp,
});
export type StoredVolume = z.infer<typeof storedVolume>;
