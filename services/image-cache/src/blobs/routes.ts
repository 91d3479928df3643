import { once } from 'node:events';
import type { BlobCache } from '@offshoot/blob-cache';
import { digest, OffshootError, type BlobRef } from '@offshoot/contracts';
import { requireClusterToken } from '@offshoot/service';
import type { Express, Request, Response } from 'express';

const ROUTE = '/v1/blobs/:digest';
/** Twice the largest disk. */
const MAX_BLOB_BYTES = 2 * 1024 ** 4;
/** A peer that neither sends nor takes a byte for this long has gone. */
const SILENCE_MS = 120_000;

interface Served {
  cache: BlobCache;
  has(blob: BlobRef): Promise<boolean>;
  receive(blob: BlobRef, body: AsyncIterable<Buffer>): Promise<void>;
}

const invalid = (message: string) => new OffshootError('invalid_request', message);

/** docs/cache.md describes these routes. */
export function serveBlobs(app: Express, clusterToken: string, blobs: Served): void {
  const guard = requireClusterToken(clusterToken);
  app.get('/v1/cache', guard, (_request, response) => void response.json(blobs.cache.stats()));
  app.head(ROUTE, guard, async (request, response) => {
    response.status((await blobs.has(blobOf(request))) ? 200 : 404).end();
  });
  app.get(ROUTE, guard, (request, response) => sendRange(blobs.cache, request, response));
  app.put(ROUTE, guard, async (request, response) => {
    const blob = blobOf(request);
    if (request.headers['content-length'] !== String(blob.sizeBytes)) {
      throw invalid(`the Content-Length must be the size, ${blob.sizeBytes}`);
    }
    // Storing a whole upload is silent, and may take long.
    response.setTimeout(SILENCE_MS, () => request.complete || response.destroy());
    // Left open after a failure, so that the sender hears the reason.
    const body = request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
    await blobs.receive(blob, body).finally(() => request.resume());
    response.status(204).end();
  });
}

/** The size comes with the request, since asking the store for it would cost a round trip. */
function blobOf({ params, query: { size } }: Request): BlobRef {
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

async function sendRange(cache: BlobCache, request: Request, response: Response): Promise<void> {
  const blob = blobOf(request);
  const { range, 'cache-control': cacheControl } = request.headers;
  const { offset, length } = rangeOf(range, blob);
  const gone = new AbortController();
  response.once('close', () => response.writableFinished || gone.abort());
  response.setTimeout(SILENCE_MS);

  for await (const piece of cache.read(blob, offset, length, cacheControl === 'no-cache')) {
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
