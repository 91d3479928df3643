import { mkdir, mkdtemp, rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join, resolve } from 'node:path';
import { BlockdError } from '@offshoot/block-client';
import { MIB, OffshootError, type BlobRef } from '@offshoot/contracts';
import { Slots } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Blobs } from '../blobs';
import { isDiskFull } from '../disk-full';
import type { LayerCache } from '../layer-cache';
import type { Progress } from '../progress';
import type { Turns } from '../turns';
import { Conversion, type LayerSource, type SharedParts } from './conversion';
import { LayerDaemon } from './layer-daemon';

export type { LayerSource };

/** What overlaybd's own reader takes. */
export const MAX_LAYERS = 255;
const MIN_DISK_BYTES = 16 * MIB;
const MAX_DISK_BYTES = 1024 * 1024 * MIB;
const STARVED_MS = 1000;
const DIFF_ID = /^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$/;

export interface ConverterOptions {
  cache: LayerCache;
  turns: Turns;
  blobs: Blobs;
  /** The converter's alone: it is emptied at the start. */
  dir: string;
  blockdBinary: string;
  log: Logger;
  /** Layers in conversion at once. By default the number of cores, from 4 to 8. */
  concurrency?: number;
  /** How long a layer may wait for its bytes before it lets another convert. */
  starvedMs?: number;
}

/** Turns the layers of OCI images into stored overlaybd layers of an ext4 disk, each chain once. */
export class Converter {
  private readonly closing = new AbortController();
  private readonly active = new Map<Promise<unknown>, AbortController>();

  private constructor(
    private readonly dir: string,
    private readonly shared: SharedParts,
  ) {}

  static async open(options: ConverterOptions): Promise<Converter> {
    const { cache, turns, blobs, blockdBinary, log } = options;
    const dir = resolve(options.dir);
    // A process that a crash orphaned may still be writing here.
    await rm(dir, { recursive: true, force: true, maxRetries: 5 });
    await mkdir(dir, { recursive: true, mode: 0o700 });
    return new Converter(dir, {
      cache,
      turns,
      blobs,
      blockdBinary,
      daemon: new LayerDaemon({ binary: blockdBinary, dir, blobs: blobs.cache, log }),
      slots: new Slots(options.concurrency ?? Math.min(Math.max(4, availableParallelism()), 8)),
      starvedMs: options.starvedMs ?? STARVED_MS,
    });
  }

  /**
   * One blob for each of `layers`, lowest first. No layers gives one blob, an empty filesystem.
   * Fails with `too_large` if they do not fit. Layers below one that fails stay converted.
   */
  async convert(
    project: string,
    layers: LayerSource[],
    diskBytes: number,
    progress: Progress,
  ): Promise<BlobRef[]> {
    check(layers, diskBytes);
    this.closing.signal.throwIfAborted();
    const stop = new AbortController();
    const cancel = () => stop.abort(new OffshootError('cancelled', 'the conversion was cancelled'));
    progress.signal.addEventListener('abort', cancel);
    if (progress.signal.aborted) cancel();
    const work = this.inFolder((dir) =>
      new Conversion(this.shared, { project, diskBytes, progress, dir, stop }).run(layers),
    );
    this.active.set(work, stop);
    try {
      return await work;
    } catch (error) {
      throw explain(stop.signal.aborted ? stop.signal.reason : error);
    } finally {
      this.active.delete(work);
      progress.signal.removeEventListener('abort', cancel);
    }
  }

  /** Fails what is running with `unavailable`, and waits until its processes and files are gone. */
  async close(): Promise<void> {
    this.closing.abort(new OffshootError('unavailable', 'the image cache is shutting down'));
    for (const stop of this.active.values()) stop.abort(this.closing.signal.reason);
    await Promise.allSettled(this.active.keys());
    await this.shared.daemon.stop();
  }

  private async inFolder<T>(work: (dir: string) => Promise<T>): Promise<T> {
    const dir = await mkdtemp(join(this.dir, 'image-'));
    try {
      return await work(dir);
    } finally {
      await rm(dir, { recursive: true, force: true });
    }
  }
}

function check(layers: LayerSource[], diskBytes: number): void {
  if (diskBytes % 4096 !== 0 || diskBytes < MIN_DISK_BYTES || diskBytes > MAX_DISK_BYTES) {
    throw new OffshootError(
      'invalid_request',
      "a disk's size must be a multiple of 4 KiB, from 16 MiB to 1 TiB",
    );
  }
  if (layers.length > MAX_LAYERS) {
    throw new OffshootError(
      'invalid_image',
      `the image has ${layers.length} layers, and the limit is ${MAX_LAYERS}`,
    );
  }
  const bad = layers.find(({ diffId }) => !DIFF_ID.test(diffId));
  if (bad) throw new OffshootError('invalid_image', `${bad.label}: its diff id is not a digest`);
}

function explain(cause: unknown): unknown {
  if (cause instanceof OffshootError) return cause;
  if (isDiskFull(cause)) {
    return new OffshootError('no_space', "the image cache's disk is full", { cause });
  }
  if (cause instanceof BlockdError && (cause.code === 'unavailable' || cause.code === 'corrupt')) {
    return new OffshootError(cause.code, 'the converted layers could not be read', { cause });
  }
  return cause;
}
