import { warmKeyOf, type LayerRef } from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';

const KEPT = 256;
/** A boot adds up to two layers to its image, so the image's top layer is among these. */
const TOP_LAYERS = 3;

/** The images that this node ran lately, and so is likely to have in its cache. */
export class WarmImages {
  private readonly recent = new LRUCache<string, true>({ max: KEPT });

  note(disk: LayerRef[]): void {
    const shared = disk.flatMap(({ digest, own }) => (digest && !own ? [digest] : []));
    for (const digest of shared.slice(-TOP_LAYERS)) this.recent.set(warmKeyOf(digest), true);
  }

  keys(): string[] {
    return [...this.recent.keys()];
  }
}
