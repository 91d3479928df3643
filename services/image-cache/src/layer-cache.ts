import { hash } from 'node:crypto';
import { basename } from 'node:path';
import { blobRef, type BlobRef } from '@offshoot/contracts';
import { Records, type ObjectStore } from '@offshoot/object-store';
import { counter, type Logger } from '@offshoot/telemetry';
import * as z from 'zod';
import type { Blobs } from './blobs';
import { patiently } from './patience';
import type { Progress } from './progress';

/** A stored format. */
const record = z.object({ version: z.literal(1), layers: z.array(blobRef) });

const lookups = counter('offshoot.image.lookups', 'Looks for a cached conversion or build step');

/** Records lie in one folder, so that a sweep can list them. */
const idOf = (key: string) => hash('sha256', key);

export interface LayerCacheParts {
  store: ObjectStore;
  blobs: Pick<Blobs, 'has' | 'isStored'>;
  /** How long the layers of a record are retained after its last use. */
  lifetimeMs: number;
  log: Logger;
}

/**
 * The layers that earlier conversions, or build steps, have made. A record only saves work, and does
 * not keep its layers for ever: one that is damaged, or whose layers are, or are gone, is a miss.
 */
export class LayerCache {
  private readonly records: Records<typeof record>;
  private readonly folder: string;

  constructor(
    private readonly kind: 'conversions' | 'build-steps',
    private readonly parts: LayerCacheParts,
  ) {
    this.folder = `${kind}/v2`;
    this.records = new Records(parts.store, this.folder, record, parts.log);
  }

  /** The layers are in the store, and stay there until the work of `progress` has ended. */
  async get(key: string, progress: Progress): Promise<BlobRef[] | null> {
    const { blobs, lifetimeMs } = this.parts;
    const id = idOf(key);
    const layers = await patiently(progress.signal, async () => {
      const found = (await this.records.get(id)) ?? (await this.adoptOlder(key));
      // With no layers, only its own date can show that it is in use.
      if (found?.layers.length === 0) await this.records.put(id, found);
      return found && (await blobs.has(found.layers, lifetimeMs)) ? found.layers : null;
    });
    lookups.add(1, { cache: this.kind, result: layers ? 'hit' : 'miss' });
    if (layers) await progress.keep(layers);
    return layers;
  }

  /** The layers must have been stored a moment ago, or be kept by `progress`. */
  async put(key: string, layers: BlobRef[], progress: Progress): Promise<void> {
    const { blobs, lifetimeMs } = this.parts;
    await progress.keep(layers);
    await patiently(progress.signal, async () => {
      if (await blobs.has(layers, lifetimeMs))
        await this.records.put(idOf(key), { version: 1, layers });
    });
  }

  /** Deletes the records that can only be misses. It retains nothing. */
  async sweep(signal: AbortSignal): Promise<void> {
    const { store, blobs, lifetimeMs } = this.parts;
    for await (const { key, modifiedAt } of store.scan(this.folder)) {
      if (signal.aborted) return;
      if (Date.now() - modifiedAt.getTime() < lifetimeMs) continue;
      const id = basename(key, '.json');
      const layers = (await this.records.get(id))?.layers ?? [];
      const stored = await Promise.all(layers.map((layer) => blobs.isStored(layer)));
      if (layers.length === 0 || stored.includes(false)) await this.records.delete(id);
    }
  }

  /** Earlier releases stored a record under its key itself. */
  private async adoptOlder(key: string): Promise<z.infer<typeof record> | null> {
    const { store } = this.parts;
    const body = await store.get(key);
    if (!body) return null;
    await store.put(`${this.folder}/${idOf(key)}.json`, body);
    await store.delete(key);
    return this.records.get(idOf(key));
  }
}
