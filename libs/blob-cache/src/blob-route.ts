import { once } from 'node:events';
import { digest, OffshootError, type BlobRef } from '@offshoot/contracts';
import type { Request, Response } from 'express';

/** Where image-cache and nodes serve blobs; docs/reference/cache.md describes it. */
export const BLOB_ROUTE = '/v1/blobs/:digest';
/** A peer that neither sends nor takes a byte for this long has gone. */
export const PEER_SILENCE_MS = 120_000;
/** Twice the largest disk. */
const MAX_BLOB_BYTES = 2 * 1024 ** 4;

type Read = (
  blob: BlobRef,
  offset: number,
  length: number,
  fresh: boolean,
) => AsyncIterable<Uint8Array>;

const invalid = (message: string) => new OffshootError('invalid_request', message);

/** The size comes with the request, since asking the store for it would cost a round trip. */
export function blobOf({ params, query: { size } }: Request): BlobRef {
  const parsed = digest.safeParse(params.digest);
  if (!parsed.success) throw invalid('a digest is "sha256:" and 64 hex digits');
  if (typeof size !== 'string' || !/^\d{1,15}$/.test(size)) {
    throw invalid('the query must give the size of the blob in bytes, as size=N');
  }
  if (Number(size) > MAX_BLOB_BYTES) {
    throw new OffshootError('too_large', `a blob holds at most ${MAX_BLOB_BYTES} bytes`);
  }
  return { digest: parsed.data, sizeBytes: Number(size) };
}

function rangeOf(header: string | undefined, blob: BlobRef): { offset: number; length: number } {
  if (header === undefined) return { offset: 0, length: blob.sizeBytes };
  const [, first, last] = /^bytes=(\d{1,15})-(\d{0,15})$/.exec(header) ?? [];
  const length = (last ? Number(last) + 1 : blob.sizeBytes) - Number(first);
  if (!(length > 0)) throw invalid('the Range must be one range in the blob, as bytes=FIRST-LAST');
  return { offset: Number(first), length };
}

/** Answers a GET with the blob, or with the one range that it asks for. */
export async function sendRange(read: Read, request: Request, response: Response): Promise<void> {
  const blob = blobOf(request);
  const { range, 'cache-control': cacheControl } = request.headers;
  const { offset, length } = rangeOf(range, blob);
  const gone = new AbortController();
  response.once('close', () => response.writableFinished || gone.abort());
  response.setTimeout(PEER_SILENCE_MS);

  for await (const piece of read(blob, offset, length, cacheControl === 'no-cache')) {
    // The head waits for the first bytes, so that a missing blob gets a proper error.
    if (!response.headersSent) {
      response.writeHead(range ? 206 : 200, {
        'content-type': 'application/octet-stream',
        'content-length': length,
        ...(range && {
          'content-range': `bytes ${offset}-${offset + length - 1}/${blob.sizeBytes}`,
        }),
      });
    }
    if (!response.write(piece)) await once(response, 'drain', { signal: gone.signal });
  }
  response.end();
}
