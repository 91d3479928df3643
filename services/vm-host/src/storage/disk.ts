import { stat } from 'node:fs/promises';
import type { BlockExport, ListedExport } from '@offshoot/block-client';
import { OffshootError, type LayerRef } from '@offshoot/contracts';
import { LayerStack, type Storage } from './layer-stack';

/** A guest's root disk: sealed layers under one writable top. */
export class Disk {
  private constructor(
    private readonly storage: Storage,
    readonly served: BlockExport,
    readonly stack: LayerStack,
    private top: { id: string },
    /** Tops that were switched out but whose files are not complete. A full disk leaves them so. */
    private readonly unfinished: { id: string }[] = [],
  ) {}

  static async open(
    storage: Storage,
    lower: LayerRef[],
    sizeBytes: number,
    vacant?: BlockExport,
  ): Promise<Disk> {
    const { blockd, layers } = storage;
    const stack = new LayerStack(storage, lower);
    const top = layers.reserve();
    try {
      const served = await blockd.openDisk({
        layers: stack.paths,
        top: layers.pathOf(top),
        sizeBytes,
        into: vacant?.id,
      });
      return new Disk(storage, served, stack, top);
    } catch (error) {
      layers.release([top]);
      stack.release();
      throw error;
    }
  }

  /**
   * Takes over an open disk. Only blockd knows how far its last owner's seals and merges got.
   * `first` are the layers that it was opened with, and so include all its blobs.
   */
  static async adopt(storage: Storage, listed: ListedExport, first: LayerRef[]): Promise<Disk> {
    const { layers } = storage;
    const known = new Map(first.map((layer) => [layers.pathOf(layer), layer]));
    const lower = await Promise.all(
      listed.stack.layers.map(
        async (path) =>
          known.get(path) ?? { ...layers.at(path), fileBytes: (await stat(path)).size },
      ),
    );
    const unfinished = listed.stack.tops.map((path) => layers.at(path));
    const top = unfinished.pop();
    if (!top) throw new Error(`export ${listed.id} is no disk`);
    layers.hold([...unfinished, top]);
    return new Disk(storage, listed, new LayerStack(storage, lower), top, unfinished);
  }

  /** Does ahead of a capture's stall what would otherwise lengthen it. */
  async prepare(): Promise<void> {
    const { blockd } = this.storage;
    await this.stack.applyMerge(({ paths }) => blockd.rebase(this.served.id, paths));
    await blockd.flush(this.served.id);
  }

  /** Ends the top layer. The guest must be stopped. */
  async seal(): Promise<void> {
    const { blockd, layers } = this.storage;
    let spare = layers.reserve();
    try {
      const { sealed } = await blockd.seal(this.served.id, layers.pathOf(spare));
      if (sealed === null) return;
      this.unfinished.push(this.top);
      layers.hold([this.top]);
      [this.top, spare] = [spare, this.top];
    } finally {
      layers.release([spare]);
    }
  }

  /** Completes the sealed tops, oldest first, and returns the stack that they are now part of. */
  async finish(): Promise<LayerRef[]> {
    const { blockd, layers } = this.storage;
    await this.refuseIfWritesWereLost();
    for (const layer of [...this.unfinished]) {
      const { fileBytes } = await blockd.finish(layers.pathOf(layer));
      this.stack.push({ id: layer.id, fileBytes });
      layers.release(this.unfinished.splice(0, 1));
    }
    return this.stack.refs;
  }

  async close(): Promise<void> {
    try {
      await this.storage.blockd.close(this.served.id);
    } finally {
      this.storage.layers.release([this.top, ...this.unfinished]);
      this.stack.release();
    }
  }

  /**
   * On ublk the host's cache acknowledges a write before blockd sees it. If storage then refused
   * it, the guest believes in data that no layer has, and a snapshot would pass that on in silence.
   */
  private async refuseIfWritesWereLost(): Promise<void> {
    const { blockd } = this.storage;
    if (blockd.frontEnd !== 'ublk') return;
    const { exports } = await blockd.stats(this.served.id);
    if (exports.every(({ failedWrites }) => failedWrites === 0)) return;
    throw new OffshootError(
      'corrupt',
      "the node's disk refused some of this sandbox's writes, so it can no longer be captured",
    );
  }
}
