import type { BlobCache } from '@offshoot/blob-cache';
import { layersOf, type Image, type SnapshotManifest } from '@offshoot/contracts';
import { annotate } from '@offshoot/telemetry';
import { blobsAmong } from './layers';

/** Notes in the current span what the cache did for the blobs of `source` during `work`. */
export function withCacheCounts<T>(
  { tallies }: Pick<BlobCache, 'tallies'>,
  source: SnapshotManifest | Image,
  work: () => Promise<T>,
): Promise<T> {
  const blobs = 'layers' in source ? source.layers : blobsAmong(layersOf(source));
  const digests = blobs.map(({ digest }) => digest);
  return tallies.during(digests, work, ({ hits, misses, fetchedBytes }) =>
    annotate({
      'offshoot.cache.hits': hits,
      'offshoot.cache.misses': misses,
      'offshoot.cache.fetched_bytes': fetchedBytes,
    }),
  );
}
