import { z } from 'zod';
import { OffshootError } from './errors';
import { count, digest } from './fields';

/** Immutable bytes that image-cache serves by range. */
export const blobRef = z.object({ digest, sizeBytes: count });
export type BlobRef = z.infer<typeof blobRef>;

/** Where the object store keeps a blob. A stored format. */
export function blobKey(text: string): string {
  if (!digest.safeParse(text).success) {
    const shown = JSON.stringify(text.slice(0, 100));
    throw new OffshootError('invalid_request', `${shown} is not a digest`);
  }
  return `blobs/${text.replace(':', '/')}`;
}

/** Where it keeps the note that a blob is read from a registry instead. A stored format. */
export const externalKey = (text: string): string =>
  `${blobKey(text).replace('blobs', 'externals')}.json`;

export const blobRange = blobRef.extend({ offset: count, length: count });
export type BlobRange = z.infer<typeof blobRange>;

/** Copies of `ranges`, end to end in one blob, so that a few large reads fetch them all. */
export const pack = z.object({ blob: blobRef, ranges: z.array(blobRange) });
export type Pack = z.infer<typeof pack>;
