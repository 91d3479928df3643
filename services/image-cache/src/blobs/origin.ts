import type { Origin } from '@offshoot/blob-cache';
import { blobKey, OffshootError, type BlobRef } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { annotate, counter, currentTraceparent, inSpan } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';

const fetchedBytes = counter(
  'offshoot.image.fetched.bytes',
  'Bytes of blobs that image-cache fetched',
);

export interface OriginParts {
  store: ObjectStore;
  /** How to read a blob that stays in its registry, or null if it is no such blob. */
  external: (blob: BlobRef) => Promise<Origin | null>;
  /** How to read a local copy of a blob that the store should have, or null if there is none. */
  spare: (blob: BlobRef) => Promise<Origin | null>;
  /** The store's copy may be damaged, or is missing although there is a spare. */
  onDoubt: (blob: BlobRef) => void;
}

/** Reads from the object store, in one request, and failing that from a spare copy or a registry. */
export function storeOrigin({ store, external, spare, onDoubt }: OriginParts): Origin {
  // Spares each read of a registry's blob a vain request to the store.
  const elsewhere = new LRUCache<string, Origin>({ max: 4096, ttl: 60_000 });
  return async function* (blob, offset, length, signal, fresh) {
    const id = `${blob.digest}/${blob.sizeBytes}`;
    const fetch = new Fetch(blob);
    const rest = (origin: Origin) =>
      origin(blob, offset + fetch.doneBytes, length - fetch.doneBytes, signal, fresh);
    try {
      const known = fresh ? undefined : elsewhere.get(id);
      if (known) return yield* fetch.from('registry', rest(known));
      if (fresh) onDoubt(blob);
      const isSpared = fresh && (await spare(blob));
      const stored = isSpared
        ? null
        : await store.read(blobKey(blob.digest), offset, length, signal);
      if (stored) yield* fetch.from('store', stored);
      if (fetch.doneBytes >= length) return;

      const copy = await spare(blob);
      if (stored || copy) onDoubt(blob);
      if (copy) return yield* fetch.from('assets', rest(copy));
      if (stored) throw new OffshootError('corrupt', `the stored blob ${blob.digest} is cut short`);
      const remote = await external(blob);
      if (!remote) throw new OffshootError('not_found', `there is no blob ${blob.digest}`);
      elsewhere.set(id, remote);
      yield* fetch.from('registry', rest(remote));
    } catch (cause) {
      elsewhere.delete(id);
      throw fetch.fail(
        cause instanceof OffshootError
          ? cause
          : new OffshootError('unavailable', `${blob.digest} could not be read`, { cause }),
      );
    } finally {
      fetch.end();
    }
  };
}

/** Counts the bytes of one fetch, and shows it as a span if it serves a trace. */
class Fetch {
  doneBytes = 0;
  end: () => void = () => undefined;
  private source = 'store';
  private error: Error | undefined;

  constructor({ digest }: BlobRef) {
    if (!currentTraceparent()) return;
    const ended = new Promise<void>((resolve) => (this.end = resolve));
    inSpan('image-cache.fetch', async () => {
      await ended;
      annotate({
        'offshoot.fetch.source': this.source,
        'offshoot.fetch.bytes': this.doneBytes,
        'offshoot.fetch.blob': digest.slice(0, 19),
      });
      if (this.error) throw this.error;
      // The reader gets the error too.
    }).catch(() => undefined);
  }

  async *from(source: 'store' | 'registry' | 'assets', pieces: AsyncIterable<Uint8Array>) {
    this.source = source;
    for await (const piece of pieces) {
      this.doneBytes += piece.length;
      fetchedBytes.add(piece.length, { source });
      yield piece;
    }
  }

  fail(error: Error): Error {
    return (this.error = error);
  }
}
