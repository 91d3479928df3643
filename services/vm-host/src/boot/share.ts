import { MEMORY_BLOCK_BYTES } from '@offshoot/block-client';
import { layerOf, type LayerRef, type SharedBoot } from '@offshoot/contracts';
import { packed, type Snapshot } from '../storage/device-state';
import { isBlob } from '../storage/layers';
import type { Publisher } from '../storage/publisher';
import type { Errands } from './errands';
import { recordStartup } from './startup';

export interface ShareParts {
  publisher: Publisher;
  trials: Errands;
}

/** Stores a boot snapshot's layers as blobs, and learns from a guest of those what to prefetch. */
export async function share(parts: ShareParts, local: Snapshot): Promise<SharedBoot> {
  const { publisher, trials } = parts;
  const { deviceState } = local;
  const publish = async (layers: LayerRef[], blockBytes?: number) => {
    const blobs: LayerRef[] = [];
    for (const layer of layers) {
      blobs.push(isBlob(layer) ? layer : layerOf(await publisher.layer(layer, blockBytes)));
    }
    return blobs;
  };
  const manifest = {
    ...local.manifest,
    disk: await publish(local.manifest.disk),
    memory: await publish(local.manifest.memory, MEMORY_BLOCK_BYTES),
  };
  const machine = await trials.restore({ manifest, deviceState });
  const startup = await recordStartup(machine, publisher).finally(() => machine.destroy());
  return { version: 1, ...packed({ manifest, deviceState }), startup };
}
