import { createHash } from 'node:crypto';
import { mkdir, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { blobPath, compressLayer, layerFiles } from '@offshoot/block-client';
import { hasCode, OffshootError, type BlobRef } from '@offshoot/contracts';
import { requireRoom, whileRoom } from '@offshoot/oci';
import { applyLayer, type ReadDisk } from '@offshoot/rootfs';
import { untilAborted, type Slots } from '@offshoot/service';
import type { Blobs } from '../blobs';
import type { LayerCache } from '../layer-cache';
import { patiently } from '../patience';
import type { Progress, Task } from '../progress';
import type { Turns } from '../turns';
import { chainIds, recordKey } from './chain';
import type { LayerDaemon } from './layer-daemon';
import { Lease } from './lease';

export interface LayerSource {
  diffId: string;
  label: string;
  /** As the image states it, which may be the compressed size. */
  sizeBytes: number;
  /**
   * The plain tar. It is opened only if its chain is not cached, and read to its end, where it
   * must throw unless its bytes match `diffId`.
   */
  open(signal: AbortSignal): AsyncIterable<Uint8Array>;
}

export interface SharedParts {
  cache: LayerCache;
  blobs: Blobs;
  blockdBinary: string;
  daemon: LayerDaemon;
  slots: Slots;
  starvedMs: number;
  turns: Turns;
}

interface Request {
  project: string;
  diskBytes: number;
  progress: Progress;
  dir: string;
  stop: AbortController;
}

interface Step {
  source: LayerSource;
  key: string;
  depth: number;
  /** Bytes of the plain tar read so far. */
  readBytes: number;
}

const STAT_BLOCK_BYTES = 512;

const NO_FILES: LayerSource = {
  diffId: `sha256:${createHash('sha256').digest('hex')}`,
  label: 'an empty filesystem',
  sizeBytes: 0,
  open: () => Readable.from([]),
};

/**
 * One request's walk up a chain. Whoever holds a layer's turn converts it from their own source,
 * and the others then find its record; if the holder fails, the next one tries with its own.
 * A layer is compressed and stored while the one above it is applied.
 */
export class Conversion {
  /** The stack so far, once all of it is stored. It stops the conversion instead of rejecting. */
  private stored: Promise<BlobRef[]> = Promise.resolve([]);
  /** The same stack as blockd reads it. Its top may be `localTop`, which is not stored yet. */
  private lower: string[] = [];
  private localTop: string | null = null;
  private readonly signal: AbortSignal;
  private readonly progress: Progress;

  constructor(
    private readonly shared: SharedParts,
    private readonly request: Request,
  ) {
    this.signal = request.stop.signal;
    this.progress = { ...request.progress, signal: this.signal };
  }

  async run(layers: LayerSource[]): Promise<BlobRef[]> {
    const { project, diskBytes } = this.request;
    const sources = layers.length > 0 ? layers : [NO_FILES];
    const chain = chainIds(sources.map(({ diffId }) => diffId));
    const steps = sources.map((source, index) => {
      const key = recordKey(project, chain[index] ?? '', diskBytes);
      return { source, key, depth: index + 1, readBytes: 0 };
    });
    let cached = 0;
    for (const step of steps.toReversed()) {
      if (!(await this.adopt(step))) continue;
      cached = step.depth;
      break;
    }
    for (const step of steps) this.report(step, step.depth <= cached ? 'cached' : 'waiting');
    try {
      for (const step of steps.slice(cached)) await this.climb(step);
    } finally {
      await this.stored;
    }
    this.signal.throwIfAborted();
    return this.stored;
  }

  /** Continues from a step's record, if it has one whose blobs are all in the store. */
  private async adopt({ key, depth }: Step): Promise<boolean> {
    const stack = await this.shared.cache.get(key, this.progress);
    if (stack?.length !== depth) return false;
    await this.stored;
    await this.moveTo(stack, null);
    this.stored = Promise.resolve(stack);
    return true;
  }

  private async moveTo(stack: BlobRef[], localTop: string | null): Promise<void> {
    if (this.localTop) await removeLayer(this.localTop);
    this.localTop = localTop;
    this.lower = [...stack.map(blobPath), ...(localTop ? [localTop] : [])];
  }

  /** Returns once the layer can be built on. Its turn and its slot go back when it is stored. */
  private async climb(step: Step): Promise<void> {
    const held = [await this.shared.turns.take(step.key, this.signal)];
    try {
      if (await this.adopt(step)) return this.report(step, 'cached');
      const lease = new Lease(this.shared.slots, this.shared.starvedMs, this.signal);
      held.push(() => lease.end());
      await lease.take();
      this.report(step, 'running');
      const layer = await this.build(step, lease);
      const below = await this.stored;
      await this.moveTo(below, layer);
      const handedOver = held.splice(0);
      this.stored = this.publish(step, layer, below)
        .catch((error: unknown) => {
          this.request.stop.abort(error);
          return [];
        })
        .finally(() => handedOver.forEach((release) => release()));
    } finally {
      held.forEach((release) => release());
    }
  }

  /** Makes the step's plain layer, and returns its path. */
  private async build(step: Step, lease: Lease): Promise<string> {
    const { daemon } = this.shared;
    const { signal, lower: layers } = this;
    const { diskBytes } = this.request;
    const dir = join(this.request.dir, `${step.depth}`);
    const out = `${dir}.lsmt`;
    const readLower: ReadDisk = (offset, length) =>
      untilAborted(
        daemon.use((blockd) => blockd.read({ layers, offset, length })),
        signal,
      );
    await mkdir(dir);
    try {
      const lower = layers.length > 0 ? readLower : null;
      const tar = whileRoom(dir, this.read(step, lease));
      const path = await applyLayer({ tar, lower, diskBytes, dir, signal });
      // The capture copies what was written. Its compressed copy then takes the place of `dir`.
      await requireRoom(dir, (await stat(path)).blocks * STAT_BLOCK_BYTES);
      await daemon.use(async (blockd) => {
        await removeLayer(out);
        await blockd.captureFile({ path, sizeBytes: diskBytes, base: layers, out });
      });
      return out;
    } catch (cause) {
      const { label } = step.source;
      if (!hasCode(cause, 'invalid_image', 'too_large') || cause.message.includes(label))
        throw cause;
      throw new OffshootError(cause.code, `${label}: ${cause.message}`, { cause });
    } finally {
      await rm(dir, { recursive: true, force: true });
    }
  }

  /** The step's tar. A source that ignores its signal cannot hold up a cancel or a failure. */
  private async *read(step: Step, lease: Lease): AsyncGenerator<Uint8Array, void> {
    const finished = new AbortController();
    const chunks = step.source.open(finished.signal)[Symbol.asyncIterator]();
    let ended = false;
    try {
      for (;;) {
        const next = await lease.waitFor(chunks.next());
        if (next.done) break;
        step.readBytes += next.value.length;
        this.report(step, 'running');
        yield next.value;
      }
      ended = true;
    } finally {
      if (!ended) {
        finished.abort();
        // The conversion has its own error already.
        chunks.return?.().catch(() => undefined);
      }
    }
  }

  /** The record comes last, so that it never names a blob that is not stored. */
  private async publish(step: Step, layer: string, below: BlobRef[]): Promise<BlobRef[]> {
    const { blockdBinary, blobs, cache } = this.shared;
    const compressed = `${layer}.zfile`;
    this.signal.throwIfAborted();
    await compressLayer(blockdBinary, layer, compressed);
    this.signal.throwIfAborted();
    const stack = [...below, await patiently(this.signal, () => blobs.put(compressed))];
    await cache.put(step.key, stack, this.progress);
    await rm(compressed);
    this.report(step, 'done');
    return stack;
  }

  private report({ source, depth, readBytes }: Step, state: Task['state']): void {
    this.request.progress.task({
      id: `convert:${depth}:${source.diffId}`,
      label: `convert ${source.label}`,
      doneBytes: readBytes,
      totalBytes: state === 'done' ? readBytes : null,
      state,
    });
  }
}

async function removeLayer(path: string): Promise<void> {
  await Promise.all(layerFiles(path).map((file) => rm(file, { force: true })));
}
