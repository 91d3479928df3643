import { z } from 'zod';
import { count, digest } from './fields';

/** Immutable bytes that image-cache serves by range. */
export const blobRef = z.object({ digest, sizeBytes: count });
export type BlobRef = z.infer<typeof blobRef>;

export const blobRange = blobRef.extend({ offset: count, length: count });
export type BlobRange = z.infer<typeof blobRange>;

/** Copies of `ranges`, end to end in one blob, so that a few large reads fetch them all. */
export const pack = z.object({ blob: blobRef, ranges: z.array(blobRange) });
export type Pack = z.infer<typeof pack>;
