import { setTimeout as sleep } from 'node:timers/promises';
import type { BlobCache } from '@offshoot/blob-cache';
import type { Blockd } from '@offshoot/block-client';
import type { BlobRef, SharedBoot, SnapshotManifest } from '@offshoot/contracts';
import { blobsAmong, type Layers } from '../storage/layers';
import type { WorkingSets } from '../storage/working-sets';

/** A layer this small arrives whole in the time of a few reads from a distant store. */
const SMALL_LAYER_BYTES = 16 * 2 ** 20;
const MAX_WHOLE_BYTES = 48 * 2 ** 20;
/** A restore goes ahead without the startup pack, rather than wait longer to hear of it. */
const BOOT_WAIT_MS = 250;

export interface PrefetchParts {
  cache: Pick<BlobCache, 'prefetch' | 'prefetchRanges'>;
  blockd: Pick<Blockd, 'locate'>;
  layers: Pick<Layers, 'pathOf'>;
  workingSets: Pick<WorkingSets, 'adopt'>;
  findBoot(key: string): Promise<SharedBoot | null>;
}

/** The sandbox's own layers that are worth fetching whole: memory before disk, and newest first. */
export function smallLayers({ disk, memory }: SnapshotManifest): BlobRef[] {
  let room = MAX_WHOLE_BYTES;
  return blobsAmong([...disk, ...memory].filter(({ own }) => own).reverse()).filter(
    ({ sizeBytes }) => sizeBytes <= Math.min(SMALL_LAYER_BYTES, room) && (room -= sizeBytes) >= 0,
  );
}

/**
 * Begins to fetch, in a few large reads, what a guest from elsewhere would read in hundreds of small
 * ones: its small layers, and what every guest of its boot snapshot touches. Never fails.
 */
export async function prefetch(parts: PrefetchParts, manifest: SnapshotManifest): Promise<void> {
  const { cache, blockd, layers, workingSets } = parts;
  const { bootKey, memory } = manifest;
  const whole = smallLayers(manifest);
  void cache.prefetchRanges(whole.map((blob) => ({ ...blob, offset: 0, length: blob.sizeBytes })));
  if (bootKey === undefined) return;

  const useBoot = async () => {
    const boot = await parts.findBoot(bootKey);
    // One that was booted anew has other memory.
    if (!boot?.startup || boot.manifest.memory[0]?.digest !== memory[0]?.digest) return;
    const { pack, memory: pages } = boot.startup;
    void cache.prefetch(pack);
    workingSets.adopt(memory, pages);
    blockd
      .locate({ layers: memory.map(layers.pathOf), ranges: pages })
      .then((ranges) => cache.prefetchRanges(ranges))
      .catch(() => undefined);
  };
  // Whatever is wrong, the restore reports it if it matters.
  await Promise.race([useBoot().catch(() => undefined), sleep(BOOT_WAIT_MS)]);
}
