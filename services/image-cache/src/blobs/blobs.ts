import { createHash, randomUUID } from 'node:crypto';
import { mkdir, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { BlobCache, describeFile, type Origin } from '@offshoot/blob-cache';
import { blobKey, OffshootError, type BlobRef } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import { storeOrigin } from './origin';
import { serveBlobs } from './routes';

/** The delay lets a cold start finish before its pack is written. */
const TIMING = { stallMs: 60_000, writeDelayMs: 1000 };

export interface BlobsOptions {
  store: ObjectStore;
  /** Its folders `v1` and `incoming` are for this alone. */
  dir: string;
  maxBytes: number;
  /** How to read a blob that the store lacks, or null if it is nowhere. */
  external: (blob: BlobRef) => Promise<Origin | null>;
  log: Logger;
}

/** The cluster's blobs. Writes go straight to the object store, and reads go through a cache. */
export class Blobs {
  private constructor(
    readonly cache: BlobCache,
    private readonly store: ObjectStore,
    private readonly incoming: string,
  ) {}

  static async open({ store, dir, maxBytes, external, log }: BlobsOptions): Promise<Blobs> {
    const incoming = join(dir, 'incoming');
    await rm(incoming, { recursive: true, force: true }).catch((err: unknown) =>
      log.warn({ err }, 'unfinished uploads could not be removed'),
    );
    const origin = storeOrigin(store, external);
    const cache = await BlobCache.open({ dir, maxBytes, origin, log, ...TIMING });
    return new Blobs(cache, store, incoming);
  }

  /** Stores a file durably, unless it is there. The caller still owns `path`. */
  async put(path: string): Promise<BlobRef> {
    const blob = await describeFile(path);
    await this.keep(blob, path);
    return blob;
  }

  /** Whether the object store has it. */
  async has(digest: string): Promise<boolean> {
    return (await this.store.size(blobKey(digest))) !== null;
  }

  /** Adds the routes by which nodes read and upload blobs. */
  serve(app: Express, clusterToken: string): void {
    serveBlobs(app, clusterToken, {
      cache: this.cache,
      has: (blob) => this.isWhole(blob),
      receive: (blob, body) => this.receive(blob, body),
    });
  }

  close(): Promise<void> {
    return this.cache.close();
  }

  /** An object of the wrong size is damaged, and the next upload mends it. */
  private async isWhole(blob: BlobRef): Promise<boolean> {
    return (await this.store.size(blobKey(blob.digest))) === blob.sizeBytes;
  }

  private async keep(blob: BlobRef, path: string): Promise<void> {
    try {
      if (!(await this.isWhole(blob))) await this.store.putFile(blobKey(blob.digest), path);
    } catch (error) {
      throw storageError(error);
    }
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
  const { code } = cause as NodeJS.ErrnoException;
  return code === 'ENOSPC' || code === 'EDQUOT'
    ? new OffshootError('no_space', 'there is no space to store a layer', { cause })
    : new OffshootError('unavailable', 'a layer could not be stored', { cause });
}
