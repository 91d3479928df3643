import { createHash, randomUUID } from 'node:crypto';
import { mkdir, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { BlobCache, describeFile } from '@offshoot/blob-cache';
import { blobKey, describeBytes, OffshootError, type BlobRef } from '@offshoot/contracts';
import { counter, type Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import { isDiskFull } from '../disk-full';
import { storeOrigin, type OriginParts } from './origin';
import { serveBlobs } from './routes';
import type { Suspects } from './suspects';

/** The delay lets a cold start finish before its pack is written. */
const TIMING = { stallMs: 60_000, writeDelayMs: 1000 };

const damaged = counter(
  'offshoot.image.damaged.blobs',
  'Stored blobs that did not match their digests',
);

export interface BlobsOptions extends Omit<OriginParts, 'onDoubt'> {
  /** Its folders `v1` and `incoming` are for this alone. */
  dir: string;
  maxBytes: number;
  /** Keeps the collector off these for `forMs`, and for its grace at least. */
  retain: (digests: string[], forMs?: number) => Promise<void>;
  suspects: Suspects;
  log: Logger;
}

/**
 * The cluster's blobs. Writes go straight to the object store, and reads go through a cache. A blob
 * is retained before the store is asked about it, or the collector could delete it after the answer.
 */
export class Blobs {
  private constructor(
    readonly cache: BlobCache,
    private readonly options: BlobsOptions,
    private readonly incoming: string,
  ) {}

  static async open(options: BlobsOptions): Promise<Blobs> {
    const { dir, maxBytes, suspects, log } = options;
    const incoming = join(dir, 'incoming');
    await rm(incoming, { recursive: true, force: true }).catch((err: unknown) =>
      log.warn({ err }, 'unfinished uploads could not be removed'),
    );
    const origin = storeOrigin({ ...options, onDoubt: ({ digest }) => suspects.add(digest) });
    const cache = await BlobCache.open({ dir, maxBytes, origin, log, ...TIMING });
    return new Blobs(cache, options, incoming);
  }

  /** Stores a file durably, unless it is there. The caller still owns `path`. */
  async put(path: string): Promise<BlobRef> {
    const blob = await describeFile(path);
    await this.keep(blob, path);
    return blob;
  }

  /** As `put`, for a file that is known to be this blob. It replaces a damaged copy. */
  async keep(blob: BlobRef, path: string): Promise<void> {
    const { store, retain, suspects } = this.options;
    try {
      if (await this.has([blob])) return;
      await store.putFile(blobKey(blob.digest), path);
      await suspects.delete(blob.digest);
      // A long transfer may have used up most of the grace.
      await retain([blob.digest]);
    } catch (error) {
      throw storageError(error);
    }
  }

  /** Retains them, and says whether the object store has them all, with no known damage. */
  async has(blobs: BlobRef[], forMs = 0): Promise<boolean> {
    await this.options.retain(
      blobs.map(({ digest }) => digest),
      forMs,
    );
    const isSound = async (blob: BlobRef) => (await this.isStored(blob)) && this.isCleared(blob);
    return !(await Promise.all(blobs.map(isSound))).includes(false);
  }

  /** At this instant only. An object of the wrong size is damaged, and the next upload mends it. */
  async isStored(blob: BlobRef): Promise<boolean> {
    return (await this.options.store.size(blobKey(blob.digest))) === blob.sizeBytes;
  }

  /** Adds the routes by which nodes read and upload blobs. */
  serve(app: Express, clusterToken: string): void {
    serveBlobs(app, clusterToken, {
      cache: this.cache,
      has: (blob) => this.has([blob]),
      receive: (blob, body) => this.receive(blob, body),
    });
  }

  close(): Promise<void> {
    return this.cache.close();
  }

  /** Only a suspect is read whole, to see if it matches its digest. */
  private async isCleared({ digest, sizeBytes }: BlobRef): Promise<boolean> {
    const { store, suspects, log } = this.options;
    if (sizeBytes === 0 || !(await suspects.has(digest))) return true;
    const stored = await describeBytes((await store.read(blobKey(digest), 0, sizeBytes)) ?? []);
    if (stored.digest === digest) {
      await suspects.delete(digest);
      return true;
    }
    damaged.add();
    log.error({ digest }, 'a blob is damaged in the object store');
    return false;
  }

  /** The store sees nothing of an upload until all of it is known to be right. */
  private async receive(blob: BlobRef, body: AsyncIterable<Buffer>): Promise<void> {
    const path = join(this.incoming, randomUUID());
    try {
      await mkdir(this.incoming, { recursive: true, mode: 0o700 });
      const hash = createHash('sha256');
      const file = await open(path, 'wx', 0o600);
      try {
        for await (const piece of body) {
          hash.update(piece);
          await file.writeFile(piece);
        }
      } finally {
        await file.close();
      }
      const found = `sha256:${hash.digest('hex')}`;
      if (found !== blob.digest) {
        throw new OffshootError('invalid_request', `the upload is ${found}, not ${blob.digest}`);
      }
      await this.keep(blob, path);
    } catch (error) {
      throw storageError(error);
    } finally {
      await rm(path, { force: true });
    }
  }
}

function storageError(cause: unknown): OffshootError {
  if (cause instanceof OffshootError) return cause;
  return isDiskFull(cause)
    ? new OffshootError('no_space', 'there is no space to store a layer', { cause })
    : new OffshootError('unavailable', 'a layer could not be stored', { cause });
}
