import { readdir, rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { blobPath, layerFiles, type Blockd } from '@offshoot/block-client';
import { randomId, type BlobRef, type LayerRef } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { BlobHolds } from './blob-holds';
import { LayerCopies } from './layer-copies';

type Layer = LayerRef | { id: string; digest?: undefined };

export const isBlob = (layer: Layer): boolean => layer.digest !== undefined;
export const filesAmong = <Each extends Layer>(layers: Each[]) =>
  layers.filter((layer) => !isBlob(layer));
export const blobsAmong = (layers: LayerRef[]): BlobRef[] =>
  layers.flatMap(({ digest, fileBytes }) => (digest ? [{ digest, sizeBytes: fileBytes }] : []));

/**
 * This node's layer files. Snapshots and guests hold them; one that nobody holds is deleted. They
 * may be the only copies, so they lie apart from the cache, and its eviction never sees them.
 */
export class Layers {
  readonly blobs = new BlobHolds();
  readonly copies: LayerCopies;
  private readonly holders = new Map<string, number>();
  private readonly synced = new Set<string>();
  private readonly deletions = new Map<string, Promise<unknown>>();
  private collecting = false;

  constructor(
    private readonly dir: string,
    private readonly blockd: Pick<Blockd, 'sync'>,
    private readonly log: Logger,
  ) {
    this.copies = new LayerCopies(dir, this.blobs);
  }

  readonly pathOf = (layer: Layer): string =>
    layer.digest === undefined
      ? join(this.dir, `${layer.id}.lsmt`)
      : blobPath({ digest: layer.digest, sizeBytes: layer.fileBytes });

  /** The layer whose file this is. */
  at(path: string): { id: string } {
    const layer = { id: basename(path, '.lsmt') };
    if (this.pathOf(layer) !== path) throw new Error(`${path} is not in ${this.dir}`);
    return layer;
  }

  /** Names a layer that is yet to be written. The caller holds it. */
  reserve(): Layer {
    const layer = { id: randomId() };
    this.hold([layer]);
    return layer;
  }

  hold(layers: Layer[]): void {
    for (const { digest } of layers) if (digest) this.blobs.hold(digest);
    for (const { id } of filesAmong(layers)) this.holders.set(id, (this.holders.get(id) ?? 0) + 1);
  }

  release(layers: Layer[]): void {
    for (const { digest } of layers) if (digest) this.blobs.release(digest);
    for (const layer of filesAmong(layers)) {
      const remaining = (this.holders.get(layer.id) ?? 0) - 1;
      if (remaining > 0) this.holders.set(layer.id, remaining);
      else this.delete(layer);
    }
  }

  async whileHeld<T>(layers: Layer[], work: () => Promise<T>): Promise<T> {
    this.hold(layers);
    try {
      return await work();
    } finally {
      this.release(layers);
    }
  }

  /** Makes finished layers survive a power cut. */
  async sync(layers: Layer[]): Promise<void> {
    const unsynced = filesAmong(layers).filter(({ id }) => !this.synced.has(id));
    if (unsynced.length > 0) await this.blockd.sync(unsynced.map(this.pathOf));
    this.markSynced(unsynced);
  }

  markSynced(layers: Layer[]): void {
    for (const { id } of filesAmong(layers)) this.synced.add(id);
  }

  /**
   * Deletes what a crash left unheld, and from then on whatever is released. Call it only once
   * every stored snapshot, and every adopted guest, holds its layers.
   */
  async startCollecting(): Promise<void> {
    this.collecting = true;
    for (const name of await readdir(this.dir)) {
      const id = name.replace(/\..*/, '');
      if (!this.holders.has(id)) await rm(join(this.dir, name), { force: true });
    }
    await this.copies.load((id) => this.holders.has(id));
  }

  /** Waits until the files of released layers are gone. */
  async deleted(): Promise<void> {
    await Promise.all(this.deletions.values());
  }

  private delete(layer: Layer): void {
    this.holders.delete(layer.id);
    if (!this.collecting) return;
    this.synced.delete(layer.id);
    const removals = layerFiles(this.pathOf(layer)).map((file) => rm(file, { force: true }));
    const deletion = Promise.all([...removals, this.copies.forget(layer.id)])
      .catch((err: unknown) => this.log.warn({ err, layer }, 'a layer stays until the next start'))
      .finally(() => this.deletions.delete(layer.id));
    this.deletions.set(layer.id, deletion);
  }
}
