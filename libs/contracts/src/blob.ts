import { createHash } from 'node:crypto';
import * as z from 'zod';
import { OffshootError } from './errors';
import { count, digest } from './fields';

/** Immutable bytes that image-cache serves by range. */
export const blobRef = z.object({ digest, sizeBytes: count });
export type BlobRef = z.infer<typeof blobRef>;

/** Digests become paths and keys, so nothing gets past this that is not one. */
export function checkedDigest(text: string): string {
  if (/^sha256:[0-9a-f]{64}$/.test(text)) return text;
  throw new OffshootError(
    'invalid_request',
    `${JSON.stringify(text.slice(0, 100))} is not a digest`,
  );
}

/** What these bytes are called as a blob. */
export async function describeBytes(
  pieces: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
): Promise<BlobRef> {
  const hash = createHash('sha256');
  let sizeBytes = 0;
  for await (const piece of pieces) {
    hash.update(piece);
    sizeBytes += piece.length;
  }
  return { digest: `sha256:${hash.digest('hex')}`, sizeBytes };
}

/** Where the object store keeps a blob. A stored format. */
export function blobKey(text: string): string {
  return `blobs/${checkedDigest(text).replace(':', '/')}`;
}

/** Where it keeps the note that a blob is read from a registry instead. A stored format. */
export const externalKey = (text: string): string =>
  `${blobKey(text).replace('blobs', 'externals')}.json`;

export const blobRange = blobRef.extend({ offset: count, length: count });
export type BlobRange = z.infer<typeof blobRange>;

/** Copies of `ranges`, end to end in one blob, so that a few large reads fetch them all. */
export const pack = z.object({ blob: blobRef, ranges: z.array(blobRange) });
export type Pack = z.infer<typeof pack>;
