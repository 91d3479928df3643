import type { BlobCache } from '@offshoot/blob-cache';
import type { SnapshotManifest } from '@offshoot/contracts';
import { annotate } from '@offshoot/telemetry';
import { blobsAmong } from './layers';
import { layersOf } from './snapshots';

/** Notes in the current span what the cache did for a snapshot's blobs during `work`. */
export function withCacheCounts<T>(
  { tallies }: Pick<BlobCache, 'tallies'>,
  manifest: SnapshotManifest,
  work: () => Promise<T>,
): Promise<T> {
  const digests = blobsAmong(layersOf(manifest)).map(({ digest }) => digest);
  return tallies.during(digests, work, ({ hits, misses, fetchedBytes }) =>
    annotate({
      'offshoot.cache.hits': hits,
      'offshoot.cache.misses': misses,
      'offshoot.cache.fetched_bytes': fetchedBytes,
    }),
  );
}
