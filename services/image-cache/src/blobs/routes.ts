import {
  BLOB_ROUTE,
  blobOf,
  PEER_SILENCE_MS,
  sendRange,
  type BlobCache,
} from '@offshoot/blob-cache';
import { OffshootError, type BlobRef } from '@offshoot/contracts';
import { requireClusterToken } from '@offshoot/service';
import { inSpan, SpanKind } from '@offshoot/telemetry';
import type { Express } from 'express';
import { measureCache } from './measures';

interface Served {
  cache: BlobCache;
  has(blob: BlobRef): Promise<boolean>;
  receive(blob: BlobRef, body: AsyncIterable<Buffer>): Promise<void>;
}

/** docs/reference/cache.md describes these routes. */
export function serveBlobs(app: Express, clusterToken: string, blobs: Served): void {
  const guard = requireClusterToken(clusterToken);
  const measure = measureCache(blobs.cache);
  app.get('/v1/cache', guard, (_request, response) => void response.json(blobs.cache.stats()));
  app.head(BLOB_ROUTE, guard, async (request, response) => {
    response.status((await blobs.has(blobOf(request))) ? 200 : 404).end();
  });
  app.get(BLOB_ROUTE, guard, (request, response) => {
    const send = () =>
      sendRange(blobs.cache.read.bind(blobs.cache), request, response).finally(measure);
    const parent = request.get('traceparent');
    return parent ? inSpan('image-cache.read', send, { parent, kind: SpanKind.SERVER }) : send();
  });
  app.put(BLOB_ROUTE, guard, async (request, response) => {
    const blob = blobOf(request);
    if (request.headers['content-length'] !== String(blob.sizeBytes)) {
      throw new OffshootError(
        'invalid_request',
        `the Content-Length must be the size, ${blob.sizeBytes}`,
      );
    }
    // Storing a whole upload is silent, and may take long.
    response.setTimeout(PEER_SILENCE_MS, () => request.complete || response.destroy());
    // Left open after a failure, so that the sender hears the reason.
    const body = request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
    await blobs.receive(blob, body).finally(() => request.resume());
    response.status(204).end();
  });
}
