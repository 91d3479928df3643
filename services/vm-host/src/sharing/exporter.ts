import { compressLayer, DISK_BLOCK_BYTES, MEMORY_BLOCK_BYTES } from '@offshoot/block-client';
import type { BlobRef, LayerRef, PortableSnapshot } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { inSpan } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import { packed, type Snapshot } from '../storage/device-state';
import { blobsAmong, isBlob, type Layers } from '../storage/layers';
import { layersOf } from '../storage/snapshots';
import type { Loans } from './loans';
import type { Staging } from './staging';

/** Each uses several processors. */
const PARALLEL_COMPRESSIONS = 4;

export interface Exported {
  snapshot: PortableSnapshot;
  /** Its blobs that the object store may not have yet. */
  staged: BlobRef[];
}

/** Gives a snapshot of this node the form in which any node can restore it. */
export class Exporter {
  private readonly turns = new KeyedQueue();
  private readonly limit = pLimit(PARALLEL_COMPRESSIONS);

  constructor(
    private readonly parts: { layers: Layers; staging: Staging; loans: Loans; blockd: string },
  ) {}

  /** The caller holds its layers. */
  async export({ manifest, deviceState }: Snapshot): Promise<Exported> {
    const { loans, staging } = this.parts;
    await loans.settle(layersOf(manifest));
    const stacks = [
      manifest.disk.map((layer) => this.asBlob(layer, DISK_BLOCK_BYTES)),
      manifest.memory.map((layer) => this.asBlob(layer, MEMORY_BLOCK_BYTES)),
    ];
    // None may outlast the caller's hold, even if another has failed.
    await Promise.allSettled(stacks.flat());
    const [disk = [], memory = []] = await Promise.all(stacks.map((stack) => Promise.all(stack)));
    return {
      snapshot: packed({ manifest: { ...manifest, disk, memory }, deviceState }),
      staged: blobsAmong([...disk, ...memory]).filter(({ digest }) => staging.has(digest)),
    };
  }

  private async asBlob(layer: LayerRef, blockBytes: number): Promise<LayerRef> {
    if (isBlob(layer)) return layer;
    const { copies } = this.parts.layers;
    const { digest, sizeBytes } = await this.turns.run(
      layer.id,
      () => copies.of(layer.id) ?? this.limit(() => this.stage(layer, blockBytes)),
    );
    return { id: layer.id, fileBytes: sizeBytes, digest, own: true };
  }

  private async stage(layer: LayerRef, blockBytes: number): Promise<BlobRef> {
    const { layers, staging, blockd } = this.parts;
    const compress = (out: string) =>
      compressLayer(blockd, layers.pathOf(layer), out, { blockBytes });
    const attributes = { 'offshoot.layer.bytes': layer.fileBytes };
    const blob = await inSpan('compress layer', () => staging.add(compress), { attributes });
    await layers.copies.note(layer.id, blob);
    return blob;
  }
}
