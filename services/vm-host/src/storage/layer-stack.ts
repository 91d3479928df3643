import type { Blockd } from '@offshoot/block-client';
import type { LayerRef } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { isBlob, type Layers } from './layers';

/** A stack deeper than this is compacted in the background, down to half of it or less. */
export const COMPACT_ABOVE = 16;
/** Clones would each make a copy of the layers that they share, so one first adds this many, */
const OWN_LAYERS = 8;
/** unless its stack is this deep already. */
const COMPACT_INHERITED_AT = 24;
/** At this depth a capture waits for that compaction. */
export const MAX_DEPTH = 32;

/**
 * Where the run of layers to merge starts; it ends at the top. A layer joins only if it is not
 * much larger than all those above it, so that each byte is rewritten a few times at most. The
 * lowest layer is shared with the template, and is left alone.
 */
export function mergeStart(stack: LayerRef[]): number {
  let start = stack.length;
  let bytesAbove = 0;
  for (const { fileBytes } of stack.slice(1).reverse()) {
    if (start < COMPACT_ABOVE / 2 && fileBytes > 2 * bytesAbove) break;
    bytesAbove += fileBytes;
    start--;
  }
  return start;
}

interface Merge {
  start: number;
  inputs: LayerRef[];
  /** Null if it failed. */
  output: Promise<LayerRef | null>;
  ended: boolean;
}

interface Swap {
  paths: { replace: string[]; with: string };
  /** The stack as it is about to be. */
  stack: LayerRef[];
}

export interface Storage {
  layers: Layers;
  blockd: Blockd;
  log: Logger;
}

/** The sealed layers of one guest's disk or memory, lowest first. It holds them all. */
export class LayerStack {
  private stack: LayerRef[];
  private added = 0;
  private merge: Merge | undefined;

  constructor(
    private readonly storage: Storage,
    initial: LayerRef[],
  ) {
    this.stack = [...initial];
    storage.layers.hold(initial);
  }

  get refs(): LayerRef[] {
    return [...this.stack];
  }

  get paths(): string[] {
    return this.stack.map(this.storage.layers.pathOf);
  }

  /** Shared blobs lie lowest, and count as one layer: merging them would fetch and copy them whole. */
  private get floor(): number {
    return Math.max(
      0,
      this.stack.findLastIndex((layer) => isBlob(layer) && !layer.own),
    );
  }

  private get depth(): number {
    return this.stack.length - this.floor;
  }

  push(layer: LayerRef): void {
    this.storage.layers.hold([layer]);
    this.stack.push(layer);
    this.added++;
  }

  /** Starts a merge if the stack is deep. `applyMerge` puts it to use. */
  compactIfDeep(): void {
    const deepAt = this.added < OWN_LAYERS ? COMPACT_INHERITED_AT : COMPACT_ABOVE + 1;
    if (this.merge || this.depth < deepAt) return;
    const { layers, blockd, log } = this.storage;
    const start = this.floor + mergeStart(this.stack.slice(this.floor));
    const inputs = this.stack.slice(start);
    const out = layers.reserve();
    layers.hold(inputs);
    const output = blockd
      .compact({ layers: inputs.map(layers.pathOf), out: layers.pathOf(out), bottom: false })
      .then(
        ({ fileBytes }) => ({ id: out.id, fileBytes }),
        (err: unknown) => {
          log.warn({ err }, 'a compaction failed; the stack stays as it is');
          layers.release([out]);
          return null;
        },
      )
      .finally(() => {
        layers.release(inputs);
        merge.ended = true;
      });
    const merge = { start, inputs, output, ended: false };
    this.merge = merge;
  }

  /** Swaps in a merge that has ended. `swap` does so elsewhere, while the old layers are still held. */
  async applyMerge(swap: (change: Swap) => Promise<void>) {
    const { merge } = this;
    if (!merge || (!merge.ended && this.depth < MAX_DEPTH)) return;
    this.merge = undefined;
    const output = await merge.output;
    if (!output) return;
    const { layers } = this.storage;
    try {
      await swap({
        paths: { replace: merge.inputs.map(layers.pathOf), with: layers.pathOf(output) },
        stack: this.stack.toSpliced(merge.start, merge.inputs.length, output),
      });
    } catch (error) {
      layers.release([output]);
      throw error;
    }
    layers.release(this.stack.splice(merge.start, merge.inputs.length, output));
  }

  release(): void {
    const { layers } = this.storage;
    void this.merge?.output.then((output) => output && layers.release([output]));
    this.merge = undefined;
    layers.release(this.stack.splice(0));
  }
}
