import { createWriteStream } from 'node:fs';
import { open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { BlobSupplier } from '@offshoot/block-client';
import type { BlobRange, BlobRef, Pack } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import { ChunkStore } from './chunk-store';
import { checkRange, CHUNK_BYTES, chunkCount, chunkKey, chunkLength, type Origin } from './chunks';
import { BULK_RUN_CHUNKS, Fetcher, URGENT_RUN_CHUNKS } from './fetcher';
import { Tallies } from './tally';
import { Want } from './want';

/** The version of the files' layout. */
const FORMAT = 'v1';
/** Chunks to read ahead, by how many misses in a row have followed each other. */
const READ_AHEAD = [0, 0, 1, 1, 3, 7, URGENT_RUN_CHUNKS - 1];
/** What all large reads together may hold ahead of their readers: 256 MiB. */
const MAX_HELD_CHUNKS = 2048;

export interface BlobCacheOptions {
  dir: string;
  /** The most disk that the folder takes, in blocks of the filesystem. */
  maxBytes: number;
  origin: Origin;
  log: Logger;
  /** Fails a fetch that brings nothing for this long. Leave it out if the origin has a deadline. */
  stallMs?: number;
  /**
   * How long a burst of new chunks is served from memory before it is written, which leaves the
   * processor to the readers who wait for it. The default is 0, since blockd reads the files.
   */
  writeDelayMs?: number;
}

/** Counts since the cache was opened. Hits, misses and evictions are in chunks. */
export interface CacheStats {
  bytes: number;
  maxBytes: number;
  hits: number;
  misses: number;
  fetches: number;
  fetchedBytes: number;
  evictions: number;
}

/** A bounded disk cache of blobs' chunks. It holds only copies of what its origin has. */
export class BlobCache implements BlobSupplier {
  /** Where blockd finds the chunk files. */
  readonly dir: string;
  readonly tallies = new Tallies();
  private readonly store: ChunkStore;
  private readonly fetcher: Fetcher;
  /** For the chunk that a sequential reader would miss next, the misses that led up to it. */
  private readonly streaks = new LRUCache<string, number>({ max: 256 });
  private heldChunks = 0;
  private hits = 0;
  private misses = 0;

  private constructor(private readonly options: BlobCacheOptions) {
    const { dir, maxBytes, origin, log, stallMs, writeDelayMs = 0 } = options;
    this.dir = join(dir, FORMAT);
    this.store = new ChunkStore(this.dir, maxBytes, writeDelayMs, log, () =>
      this.fetcher.schedule(),
    );
    this.fetcher = new Fetcher(origin, this.store, stallMs, this.tallies);
  }

  /** Keeps what an earlier process left in the folder, as far as it fits. One process at a time. */
  static async open(options: BlobCacheOptions): Promise<BlobCache> {
    const cache = new BlobCache(options);
    await cache.flush();
    return cache;
  }

  /**
   * A chunk for blockd, which found its file missing or bad. It never needs the thread pool.
   * `damaged` says that the content was wrong, and gets past every cached copy.
   */
  async supply(blob: BlobRef, chunk: number, damaged: boolean): Promise<Buffer> {
    checkRange(blob, chunk * CHUNK_BYTES, 1);
    const key = chunkKey(blob.digest, chunk);
    if (damaged) this.store.drop(key);
    // The chunk may have arrived since blockd looked.
    const held = this.store.getSync(key, chunkLength(blob, chunk));
    if (held) {
      this.hits++;
      this.tallies.add(blob.digest, 'hits');
      return held;
    }
    this.misses++;
    const isNew = !damaged && !this.fetcher.find(blob, chunk);
    const bytes = this.fetcher.request(blob, chunk, { urgent: true, fresh: damaged });
    if (isNew) this.readAhead(blob, chunk);
    return bytes;
  }

  /** blockd read these chunks from their files. */
  touched(digest: string, chunks: number[]): void {
    this.hits += chunks.length;
    this.tallies.add(digest, 'hits', chunks.length);
    for (const chunk of chunks) this.store.use(chunkKey(digest, chunk));
  }

  /** Streams a range as it arrives. The buffers are shared, and must not be changed. */
  async *read(
    blob: BlobRef,
    offset: number,
    length: number,
    fresh = false,
  ): AsyncGenerator<Buffer> {
    checkRange(blob, offset, length);
    if (length === 0) return;
    const first = Math.floor(offset / CHUNK_BYTES);
    const end = Math.ceil((offset + length) / CHUNK_BYTES);
    const urgent = end - first <= URGENT_RUN_CHUNKS;
    const held = new Map<number, Promise<Buffer>>();
    let claimed = first;
    const claim = (count: number) => {
      for (const stop = Math.min(end, claimed + count); claimed < stop; claimed++) {
        const key = chunkKey(blob.digest, claimed);
        if (fresh) this.store.drop(key);
        if (this.store.has(key)) continue;
        held.set(claimed, this.fetcher.request(blob, claimed, { urgent, fresh }));
        this.misses++;
        this.heldChunks++;
      }
    };

    try {
      for (let chunk = first; chunk < end; chunk++) {
        // Two runs are under way at once, so the origin's latency is paid only at the start.
        if (this.heldChunks < MAX_HELD_CHUNKS) {
          if (claimed - chunk <= BULK_RUN_CHUNKS) claim(BULK_RUN_CHUNKS);
        } else if (claimed === chunk) claim(URGENT_RUN_CHUNKS);
        const bytes = await (held.get(chunk) ?? this.cached(blob, chunk));
        if (held.delete(chunk)) this.heldChunks--;
        this.store.use(chunkKey(blob.digest, chunk));
        const start = chunk * CHUNK_BYTES;
        yield bytes.subarray(Math.max(0, offset - start), offset + length - start);
      }
    } finally {
      this.heldChunks -= held.size;
    }
  }

  /**
   * Fetches from a pack the chunks that the cache lacks. They are claimed before this returns its
   * promise, so a `supply` meanwhile joins the transfer. It never rejects: a pack is only a hint.
   */
  prefetch(pack: Pack): Promise<void> {
    return this.fetchAhead(copiesIn(pack));
  }

  /** Like `prefetch`, from the blobs themselves. */
  prefetchRanges(ranges: BlobRange[]): Promise<void> {
    return this.fetchAhead(chunksOf(ranges));
  }

  /** Writes copies of `ranges`, end to end, to a new file. A failure leaves no file. */
  async writePack(ranges: BlobRange[], out: string): Promise<void> {
    const read = this.read.bind(this);
    async function* content() {
      for (const { offset, length, ...blob } of ranges) yield* read(blob, offset, length);
    }
    try {
      await pipeline(content, createWriteStream(out, { mode: 0o600 }));
    } catch (error) {
      await rm(out, { force: true });
      throw error;
    }
  }

  /**
   * Copies in a file that the origin has as `blob`, to spare fetching it back. It takes at most
   * half of the cache.
   */
  async seed(blob: BlobRef, path: string): Promise<void> {
    checkRange(blob, 0, 0);
    const file = await open(path, 'r');
    try {
      const { size } = await file.stat();
      if (size !== blob.sizeBytes) throw new Error(`${path} is not the size of ${blob.digest}`);
      const count = Math.min(chunkCount(blob), this.options.maxBytes / 2 / CHUNK_BYTES);
      for (let chunk = 0; chunk < count; chunk++) {
        const key = chunkKey(blob.digest, chunk);
        if (this.store.has(key)) continue;
        const bytes = Buffer.allocUnsafeSlow(chunkLength(blob, chunk));
        const { bytesRead } = await file.read(bytes, 0, bytes.length, chunk * CHUNK_BYTES);
        if (bytesRead < bytes.length) throw new Error(`${path} shrank while it was read`);
        this.store.put(key, bytes);
        await this.store.caughtUp();
      }
    } finally {
      await file.close();
    }
  }

  stats(): CacheStats {
    const { hits, misses } = this;
    const { fetches, fetchedBytes } = this.fetcher;
    const { bytes, evictions } = this.store;
    const { maxBytes } = this.options;
    return { bytes, maxBytes, hits, misses, fetches, fetchedBytes, evictions };
  }

  /** Resolves when what has arrived is in its files. */
  flush(): Promise<void> {
    return this.store.flush();
  }

  /** Fails the reads that wait, and writes what has arrived. */
  close(): Promise<void> {
    this.fetcher.close();
    return this.flush();
  }

  private async fetchAhead(wanted: Iterable<Want>): Promise<void> {
    const wants: Promise<Buffer>[] = [];
    try {
      // More would evict the start of the pack, and all else, to make room for its end.
      let room = this.options.maxBytes / 2;
      for (const want of wanted) {
        if (this.store.has(want.key)) {
          this.store.use(want.key);
          this.tallies.add(want.blob.digest, 'hits');
        } else if (!this.fetcher.find(want.blob, want.chunk) && (room -= want.length) >= 0) {
          wants.push(this.fetcher.claim(want).bytes);
        }
      }
      // Holding the results would hold the whole pack in memory.
      await Promise.all(wants.splice(0).map((bytes) => bytes.then(() => undefined)));
    } catch (err) {
      this.options.log.warn({ err }, 'a prefetch failed');
    }
  }

  /** A chunk that the cache held a moment ago. Its file may have gone since, or be bad. */
  private async cached(blob: BlobRef, chunk: number): Promise<Buffer> {
    const [key, length] = [chunkKey(blob.digest, chunk), chunkLength(blob, chunk)];
    // Another reader may have mended the file during the first look.
    const bytes = (await this.store.get(key, length)) ?? this.store.getSync(key, length);
    if (bytes) this.hits++;
    else this.misses++;
    return bytes ?? this.fetcher.request(blob, chunk, { urgent: true });
  }

  private readAhead(blob: BlobRef, missed: number): void {
    const streak = this.streaks.get(chunkKey(blob.digest, missed)) ?? 0;
    const ahead = READ_AHEAD[Math.min(streak, READ_AHEAD.length - 1)] ?? 0;
    const end = Math.min(chunkCount(blob), missed + 1 + ahead);
    for (let chunk = missed + 1; chunk < end; chunk++) {
      if (this.store.has(chunkKey(blob.digest, chunk)) || this.fetcher.find(blob, chunk)) return;
      void this.fetcher.request(blob, chunk, { urgent: true });
    }
    this.streaks.set(chunkKey(blob.digest, end), streak + 1);
  }
}

function* chunksOf(ranges: BlobRange[]): Generator<Want> {
  for (const { offset, length, ...blob } of ranges) {
    checkRange(blob, offset, length);
    const end = Math.ceil((offset + length) / CHUNK_BYTES);
    for (let chunk = Math.floor(offset / CHUNK_BYTES); chunk < end; chunk++) {
      yield new Want(blob, chunk, false);
    }
  }
}

/** The whole chunks that a pack holds, in its order. */
function* copiesIn(pack: Pack): Generator<Want> {
  let position = 0;
  for (const { offset, length, ...blob } of pack.ranges) {
    checkRange(blob, offset, length);
    checkRange(pack.blob, position, length);
    for (let chunk = Math.ceil(offset / CHUNK_BYTES); chunk < chunkCount(blob); chunk++) {
      const start = chunk * CHUNK_BYTES;
      if (start + chunkLength(blob, chunk) > offset + length) break;
      yield new Want(blob, chunk, false, { blob: pack.blob, offset: position + start - offset });
    }
    position += length;
  }
}
