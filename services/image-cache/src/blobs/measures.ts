import type { BlobCache } from '@offshoot/blob-cache';
import { counter, gauge } from '@offshoot/telemetry';

const chunks = counter('offshoot.image.cache.chunks', "Chunks looked for in image-cache's cache");

/** Returns the function that passes on what the cache has counted since the last call. */
export function measureCache(cache: BlobCache): () => void {
  gauge('offshoot.image.cache.bytes', "Bytes in this replica's cache", () => cache.stats().bytes);
  let before = cache.stats();
  return () => {
    const now = cache.stats();
    chunks.add(now.hits - before.hits, { result: 'hit' });
    chunks.add(now.misses - before.misses, { result: 'miss' });
    before = now;
  };
}
