import type { BlobCache, BlobClient } from '@offshoot/blob-cache';
import { compressLayer } from '@offshoot/block-client';
import type { BlobRange, BlobRef, LayerRef, Pack } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { Layers } from './layers';

/** Turns this node's files into blobs, which every node can read. */
export class Publisher {
  constructor(
    private readonly layers: Layers,
    private readonly blobs: { client: BlobClient; cache: BlobCache },
    private readonly blockdBinary: string,
  ) {}

  /** The caller holds the layer. The blob is in the object store when this returns. */
  layer(layer: LayerRef, blockBytes?: number): Promise<BlobRef> {
    return inSpan('publish layer', () =>
      this.withScratch(async (path) => {
        await compressLayer(this.blockdBinary, this.layers.pathOf(layer), path, { blockBytes });
        const blob = await this.blobs.client.upload(path);
        await this.layers.copies.note(layer.id, blob);
        await this.blobs.cache.seed(blob, path);
        return blob;
      }),
    );
  }

  pack(ranges: BlobRange[]): Promise<Pack> {
    return inSpan('publish pack', () =>
      this.withScratch(async (path) => {
        await this.blobs.cache.writePack(ranges, path);
        return { blob: await this.blobs.client.upload(path), ranges };
      }),
    );
  }

  /** Stores the file that `write` makes. */
  file(write: (path: string) => Promise<void>): Promise<BlobRef> {
    return this.withScratch(async (path) => {
      await write(path);
      return this.blobs.client.upload(path);
    });
  }

  /** A layer's name, so that the file is collected even after a crash. */
  private async withScratch<T>(work: (path: string) => Promise<T>): Promise<T> {
    const scratch = this.layers.reserve();
    try {
      return await work(this.layers.pathOf(scratch));
    } finally {
      this.layers.release([scratch]);
    }
  }
}
