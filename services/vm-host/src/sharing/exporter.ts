import { compressLayer, DISK_BLOCK_BYTES, MEMORY_BLOCK_BYTES } from '@offshoot/block-client';
import { layersOf, type BlobRef, type LayerRef, type PortableSnapshot } from '@offshoot/contracts';
import { allEnded, KeyedQueue } from '@offshoot/service';
import { inSpan } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import { packed, type Snapshot } from '../storage/device-state';
import { blobsAmong, isBlob, type Layers } from '../storage/layers';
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

  /** The caller holds its layers. No work outlasts that, even after a failure. */
  async export({ manifest, deviceState }: Snapshot): Promise<Exported> {
    const parts = [
      this.stack(manifest.memory, MEMORY_BLOCK_BYTES),
      this.stack(manifest.disk),
      ...(manifest.volumes ?? []).map(({ layers }) => this.stack(layers)),
    ];
    const [memory = [], disk = [], ...others] = await allEnded(parts);
    const volumes = manifest.volumes?.map((each, at) => ({ ...each, layers: others[at] ?? [] }));
    const portable = { ...manifest, disk, memory, ...(volumes && { volumes }) };
    return {
      snapshot: packed({ manifest: portable, deviceState }),
      staged: blobsAmong(layersOf(portable)).filter(({ digest }) => this.parts.staging.has(digest)),
    };
  }

  /** The same for one stack. */
  async stack(layers: LayerRef[], blockBytes = DISK_BLOCK_BYTES): Promise<LayerRef[]> {
    await this.parts.loans.settle(layers);
    return allEnded(layers.map((layer) => this.asBlob(layer, blockBytes)));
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
