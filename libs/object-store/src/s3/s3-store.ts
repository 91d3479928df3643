import type { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { OffshootError } from '@offshoot/contracts';
import { checkedKey, isKey, lastByteOf } from '../arguments';
import type { ObjectInfo, ObjectStore, Source } from '../object-store';
import { fileSource, SourceReader } from '../source';
import { checksumOf, type Bucket } from './bucket';
import { codeOf } from './failures';
import { abortStale, MIN_PART_BYTES, putInParts } from './multipart';

/** An answer to a request for a range. It has no body if the object ends before the range. */
interface Range {
  body?: Readable;
  objectBytes?: number;
  etag?: string;
}

/** Only S3's own word counts. A bare 404 may come from a proxy, or mean the bucket. */
function ifNoSuchKey(error: unknown): null {
  if (codeOf(error) === 'NoSuchKey') return null;
  throw error;
}

const failure = (code: string) => Object.assign(new Error(code), { code });

/** A web server that answers 200 to everything has neither stored an object nor found one. */
function fromS3<Answer extends { ETag?: string; Body?: unknown }>(answer: Answer): Answer {
  if (answer.ETag) return answer;
  (answer.Body as Readable | undefined)?.destroy();
  throw failure('NoETag');
}

/** An object store under a prefix of an S3 bucket. */
export class S3Store implements ObjectStore {
  constructor(
    private readonly bucket: Bucket,
    private readonly prefix: string,
  ) {}

  async check(): Promise<void> {
    const { name: Bucket, place } = this.bucket;
    const page = await this.bucket.ask((s3) =>
      s3.listObjectsV2({ Bucket, Prefix: this.prefix, MaxKeys: 1 }),
    );
    if (page.IsTruncated === undefined) {
      throw new OffshootError('unavailable', `${place}: that is no S3 endpoint`, {
        retryable: false,
      });
    }
  }

  async put(key: string, body: Uint8Array, abortSignal?: AbortSignal): Promise<void> {
    const request = { ...this.locate(key), Body: body, ChecksumSHA256: checksumOf(body) };
    await this.bucket.ask((s3) => s3.putObject(request, { abortSignal }).then(fromS3), abortSignal);
  }

  async putFile(key: string, path: string): Promise<void> {
    await this.putFrom(key, await fileSource(path));
  }

  async putFrom(key: string, source: Source, signal?: AbortSignal): Promise<void> {
    const { Key } = this.locate(key);
    if (source.sizeBytes > MIN_PART_BYTES) return putInParts(this.bucket, Key, source, signal);
    const reader = new SourceReader(key, source, signal);
    const body = await reader.take(reader.leftBytes);
    reader.verify();
    await this.put(key, body, signal);
  }

  async get(key: string): Promise<Buffer | null> {
    const request = { ...this.locate(key), ChecksumMode: 'ENABLED' } as const;
    return this.bucket.ask(async (s3) => {
      const answer = await s3.getObject(request).then(fromS3, ifNoSuchKey);
      return (
        answer &&
        buffer(answer.Body as Readable).catch((error: Error) => {
          // The SDK compares the body with its checksum, and has no code for a mismatch.
          throw error.message.startsWith('Checksum mismatch') ? failure('ChecksumMismatch') : error;
        })
      );
    });
  }

  async read(
    key: string,
    offset: number,
    length: number,
    signal?: AbortSignal,
  ): Promise<AsyncIterable<Uint8Array> | null> {
    const last = lastByteOf(offset, length);
    const range = await this.range(key, offset, last, signal);
    return range && this.stream(key, range, offset, last, signal);
  }

  /** Reads a byte, since the answer to a HEAD cannot say whether the key or the bucket is missing. */
  async size(key: string): Promise<number | null> {
    const range = await this.range(key, 0, 0);
    // Reading it frees the connection. The size is known even if that fails.
    if (range?.body) await buffer(range.body).catch(() => undefined);
    return range && (range.objectBytes ?? 0);
  }

  async delete(key: string, abortSignal?: AbortSignal): Promise<void> {
    const request = this.locate(key);
    await this.bucket.ask(
      (s3) => s3.deleteObject(request, { abortSignal }).catch(ifNoSuchKey),
      abortSignal,
    );
  }

  async list(folder: string): Promise<string[]> {
    const keys = [];
    for await (const { key } of this.scan(folder)) keys.push(key);
    return keys.sort();
  }

  async *scan(folder: string): AsyncIterable<ObjectInfo> {
    const { Bucket, Key } = this.locate(folder);
    for (let ContinuationToken: string | undefined; ;) {
      const page = await this.bucket.ask(async (s3) => {
        const request = { Bucket, Prefix: `${Key}/`, Delimiter: '/', ContinuationToken };
        const answer = await s3.listObjectsV2(request);
        // Any web page parses as an empty list, and a collector must not believe that.
        if (answer.IsTruncated === undefined) throw failure('NotAList');
        return answer;
      });
      for (const { Key = '', Size = 0, LastModified = new Date() } of page.Contents ?? []) {
        const key = Key.slice(this.prefix.length);
        if (isKey(key)) yield { key, sizeBytes: Size, modifiedAt: LastModified };
      }
      if (!page.IsTruncated) return;
      ContinuationToken = page.NextContinuationToken;
    }
  }

  abortStaleUploads(olderThanMs: number): Promise<number> {
    return abortStale(this.bucket, this.prefix, olderThanMs);
  }

  private range(key: string, first: number, last: number, abortSignal?: AbortSignal) {
    const request = { ...this.locate(key), Range: `bytes=${first}-${last}` };
    return this.bucket.ask(async (s3): Promise<Range | null> => {
      try {
        const { Body, ContentRange, ContentLength, ETag } = await s3.getObject(request, {
          abortSignal,
        });
        // Whoever iterates gets the error. Until then, it must not end the process.
        const body = (Body as Readable).on('error', () => undefined);
        const [, start, total] = /^bytes (\d+)-\d+\/(\d+)$/.exec(ContentRange ?? '') ?? [];
        if (Number(start) === first) return { body, objectBytes: Number(total), etag: ETag };
        body.destroy();
        if (ContentLength === 0 && ETag) return {};
        throw failure('RangeIgnored');
      } catch (error) {
        return codeOf(error) === 'InvalidRange' ? {} : ifNoSuchKey(error);
      }
    }, abortSignal);
  }

  /** A body that breaks or stalls is asked for again, from where it stopped. */
  private async *stream(
    key: string,
    opened: Range,
    offset: number,
    last: number,
    signal?: AbortSignal,
  ): AsyncIterable<Uint8Array> {
    const end = Math.min(last + 1, opened.objectBytes ?? 0);
    let { body } = opened;
    for (let attempt = 1, startMs = performance.now(); body; attempt++) {
      try {
        for await (const piece of body as AsyncIterable<Buffer>) {
          offset += piece.length;
          yield piece;
          [attempt, startMs] = [1, performance.now()];
        }
        if (offset < end) throw failure('IncompleteBody');
      } catch (error) {
        if (offset < end) await this.bucket.beforeRetry(error, attempt, startMs, signal);
      }
      if (offset >= end) return;
      const rest = await this.range(key, offset, last, signal);
      body = rest?.body;
      if (!body || rest?.etag !== opened.etag) {
        body?.destroy();
        throw new OffshootError('unavailable', `${key} changed while it was being read`);
      }
    }
  }

  private locate(key: string) {
    return { Bucket: this.bucket.name, Key: this.prefix + checkedKey(key) };
  }
}
