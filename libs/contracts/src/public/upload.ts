import * as z from 'zod';
import { count, digest, MAX_CHUNK_BYTES } from '../fields';
import { changes, reads } from './operation';

export const MAX_UPLOAD_BYTES = 32 * 2 ** 30;
export const MAX_DIGESTS_ASKED = 1000;

/** A file that a project has sent for a pull or a build, known by the SHA-256 of its bytes. */
export const upload = z.object({
  digest: z.string(),
  sizeBytes: count,
  /** Where the next piece starts. */
  receivedBytes: count,
  /** All has arrived, and matches the digest. */
  complete: z.boolean(),
});
export type Upload = z.infer<typeof upload>;

/** The name of the template that a pull of this upload makes, unless it is given another. */
export const nameOfUpload = (sha256: string): string => `upload:${sha256.slice(7, 27)}`;

export const uploadApi = {
  'upload.missing': reads(
    'image-cache',
    z.strictObject({ digests: z.array(digest).max(MAX_DIGESTS_ASKED) }),
    z.object({ missing: z.array(z.string()) }),
  ),
  /** Pieces come in order. One that has arrived already may come again. */
  'upload.write': changes(
    'image-cache',
    z.strictObject({
      digest,
      /** Of the whole file. */
      sizeBytes: count,
      offset: count.default(0),
      data: z.base64().max(4 * Math.ceil(MAX_CHUNK_BYTES / 3)),
    }),
    upload,
  ),
};
