import type { Origin } from '@offshoot/blob-cache';
import { OffshootError, type LayerRef } from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';

const KEPT = 1024;

/** Why blobs could not be fetched of late. A guest, and so its VMM, sees only an I/O error. */
export class BlobFaults {
  private readonly latest = new LRUCache<string, { error: OffshootError; atMs: number }>({
    max: KEPT,
  });

  watching(origin: Origin): Origin {
    const { latest } = this;
    return async function* (...request) {
      try {
        yield* origin(...request);
      } catch (error) {
        const [{ digest }] = request;
        if (error instanceof OffshootError) latest.set(digest, { error, atMs: performance.now() });
        throw error;
      }
    };
  }

  /** A failure to fetch one of these layers since then. One that is gone counts as damage. */
  since(sinceMs: number, layers: LayerRef[]): OffshootError | undefined {
    const faults = layers.flatMap(({ digest = '' }) => this.latest.get(digest) ?? []);
    const cause = faults.find(({ atMs }) => atMs >= sinceMs)?.error;
    if (!cause) return undefined;
    const code = ['not_found', 'invalid_request'].includes(cause.code) ? 'corrupt' : cause.code;
    return new OffshootError(code, `a layer could not be fetched: ${cause.message}`, { cause });
  }
}
