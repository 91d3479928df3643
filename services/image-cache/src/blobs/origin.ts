import type { Origin } from '@offshoot/blob-cache';
import { blobKey, OffshootError, type BlobRef } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { LRUCache } from 'lru-cache';

/** Reads from the object store, in one request, and failing that from where `external` says. */
export function storeOrigin(
  store: ObjectStore,
  external: (blob: BlobRef) => Promise<Origin | null>,
): Origin {
  // Spares each read of a registry's blob a vain request to the store.
  const elsewhere = new LRUCache<string, Origin>({ max: 4096, ttl: 60_000 });
  return async function* (blob, offset, length, signal, fresh) {
    const id = `${blob.digest}/${blob.sizeBytes}`;
    try {
      let origin = fresh ? undefined : elsewhere.get(id);
      if (!origin) {
        const stored = await store.read(blobKey(blob.digest), offset, length, signal);
        if (stored) return void (yield* stored);
        origin = (await external(blob)) ?? undefined;
        if (!origin) throw new OffshootError('not_found', `there is no blob ${blob.digest}`);
        elsewhere.set(id, origin);
      }
      yield* origin(blob, offset, length, signal, fresh);
    } catch (cause) {
      elsewhere.delete(id);
      if (cause instanceof OffshootError) throw cause;
      throw new OffshootError('unavailable', `${blob.digest} could not be read`, { cause });
    }
  };
}
