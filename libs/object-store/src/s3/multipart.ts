import type { CompletedPart, MultipartUpload, Part, S3 } from '@aws-sdk/client-s3';
import { hasCode, MIB, OffshootError } from '@offshoot/contracts';
import type { Source } from '../object-store';
import { SourceReader } from '../source';
import { checksumOf, type Bucket } from './bucket';
import { codeOf } from './failures';

export const MIN_PART_BYTES = 8 * MIB;
const MAX_PARTS = 10_000;
const MAX_OBJECT_BYTES = 5 * 2 ** 40;
const MAX_PARALLEL_PARTS = 4;
const BUFFER_BYTES = 64 * MIB;
/** How often a write starts, when other writers of its key spoil its upload. */
const ROUNDS = 3;

/** Depends on the size alone, so that every process cuts an object at the same places. */
export function planParts(sizeBytes: number): { partBytes: number; parallel: number } {
  if (sizeBytes > MAX_OBJECT_BYTES) {
    throw new OffshootError('too_large', 'an object in S3 holds at most 5 TiB');
  }
  const partBytes = Math.max(MIN_PART_BYTES, Math.ceil(sizeBytes / MAX_PARTS / MIB) * MIB);
  const fitting = Math.floor(BUFFER_BYTES / partBytes);
  return { partBytes, parallel: Math.min(MAX_PARALLEL_PARTS, Math.max(2, fitting)) };
}

/**
 * Joins an unfinished upload of the key, if there is one. Its writer may be alive, and may even
 * have other bytes. That is safe, since completing names each part by its checksum: whoever's part
 * was replaced is refused, and begins an upload of their own.
 */
export async function putInParts(
  bucket: Bucket,
  key: string,
  source: Source,
  signal?: AbortSignal,
): Promise<void> {
  const plan = planParts(source.sizeBytes);
  let found = await Upload.latest(bucket, key, signal);
  for (let round = 1; round <= ROUNDS; round++, found = undefined) {
    const upload = found ?? (await Upload.begin(bucket, key, signal));
    try {
      if (await upload.fill(new SourceReader(key, source, signal), plan)) return;
    } catch (error) {
      // If this fails too, the upload goes when it is stale.
      if (hasCode(error, 'corrupt', 'no_space')) await upload.abort().catch(() => undefined);
      throw error;
    }
    if (!found) await upload.abort();
  }
  throw new OffshootError('unavailable', `${bucket.place}: other writers keep changing ${key}`);
}

export async function abortStale(bucket: Bucket, prefix: string, olderThanMs: number) {
  const isStale = (time?: Date) => !time || Date.now() - time.getTime() >= olderThanMs;
  let count = 0;
  // MinIO takes a prefix for a whole key, so the bucket's uploads are sifted here.
  for (const { Key, UploadId, Initiated } of await listUploads(bucket)) {
    if (!Key?.startsWith(prefix) || !UploadId || !isStale(Initiated)) continue;
    const upload = new Upload(bucket, Key, UploadId);
    if (!(await upload.parts()).every((part) => isStale(part.LastModified))) continue;
    await upload.abort();
    count++;
  }
  return count;
}

async function listUploads(bucket: Bucket, Prefix?: string, abortSignal?: AbortSignal) {
  const uploads: MultipartUpload[] = [];
  for (let after = {}; ;) {
    const page = await bucket.ask(
      (s3) => s3.listMultipartUploads({ Bucket: bucket.name, Prefix, ...after }, { abortSignal }),
      abortSignal,
    );
    uploads.push(...(page.Uploads ?? []));
    if (!page.IsTruncated) return uploads;
    after = { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker };
  }
}

/** Another writer has completed or aborted the upload, or replaced one of its parts. */
function ifSpoilt(error: unknown): null {
  if (['NoSuchUpload', 'InvalidPart'].includes(codeOf(error))) return null;
  throw error;
}

class Upload {
  private readonly target: { Bucket: string; Key: string; UploadId: string };

  constructor(
    private readonly bucket: Bucket,
    Key: string,
    UploadId: string,
    private readonly signal?: AbortSignal,
  ) {
    this.target = { Bucket: bucket.name, Key, UploadId };
  }

  static async latest(bucket: Bucket, key: string, signal?: AbortSignal) {
    const [latest] = (await listUploads(bucket, key, signal))
      .filter((upload) => upload.Key === key)
      .sort((a, b) => Number(b.Initiated) - Number(a.Initiated));
    return latest?.UploadId ? new Upload(bucket, key, latest.UploadId, signal) : undefined;
  }

  static async begin(bucket: Bucket, Key: string, abortSignal?: AbortSignal): Promise<Upload> {
    const request = { Bucket: bucket.name, Key, ChecksumAlgorithm: 'SHA256' } as const;
    const { UploadId = '' } = await bucket.ask(
      (s3) => s3.createMultipartUpload(request, { abortSignal }),
      abortSignal,
    );
    return new Upload(bucket, Key, UploadId, abortSignal);
  }

  /** Sends the parts that it lacks, and completes it. False if another writer spoilt it. */
  async fill(reader: SourceReader, plan: ReturnType<typeof planParts>): Promise<boolean> {
    const present = new Map((await this.parts()).map((part) => [part.PartNumber, part]));
    const parts: CompletedPart[] = [];
    const sending = new Set<Promise<void>>();
    const failures: unknown[] = [];
    let spoilt = false;
    try {
      while (reader.leftBytes > 0 && failures.length === 0) {
        const bytes = await reader.take(Math.min(plan.partBytes, reader.leftBytes));
        const part: CompletedPart = {
          PartNumber: parts.length + 1,
          ChecksumSHA256: checksumOf(bytes),
        };
        parts.push(part);
        const there = present.get(part.PartNumber);
        if (there?.ChecksumSHA256 === part.ChecksumSHA256) part.ETag = there?.ETag;
        if (part.ETag || spoilt) continue;
        const sent: Promise<void> = this.send(part, bytes)
          .then(
            (answer) => void (answer ? (part.ETag = answer.ETag) : (spoilt = true)),
            (error) => void failures.push(error),
          )
          .finally(() => sending.delete(sent));
        sending.add(sent);
        if (sending.size >= plan.parallel) await Promise.race(sending);
      }
    } finally {
      await Promise.all(sending);
    }
    if (failures.length > 0) throw failures[0];
    reader.verify();
    return (!spoilt && (await this.complete(parts)) !== null) || this.hasBecome(parts);
  }

  async parts(): Promise<Part[]> {
    const parts: Part[] = [];
    for (let PartNumberMarker: string | undefined; ;) {
      const page = await this.ask((s3, options) =>
        s3.listParts({ ...this.target, PartNumberMarker }, options).catch(ifSpoilt),
      );
      parts.push(...(page?.Parts ?? []));
      if (!page?.IsTruncated) return parts;
      PartNumberMarker = page.NextPartNumberMarker;
    }
  }

  async abort(): Promise<void> {
    await this.ask((s3, options) => s3.abortMultipartUpload(this.target, options).catch(ifSpoilt));
  }

  private send(part: CompletedPart, Body: Buffer) {
    const { PartNumber, ChecksumSHA256 } = part;
    return this.ask((s3, options) =>
      s3.uploadPart({ ...this.target, PartNumber, ChecksumSHA256, Body }, options).catch(ifSpoilt),
    );
  }

  private complete(Parts: CompletedPart[]) {
    const request = { ...this.target, MultipartUpload: { Parts } };
    return this.ask((s3, options) => s3.completeMultipartUpload(request, options).catch(ifSpoilt));
  }

  /** Whether the object is these parts: another writer had the same, or an answer was lost. */
  private async hasBecome(parts: CompletedPart[]): Promise<boolean> {
    const { Bucket, Key } = this.target;
    const head = await this.ask((s3, options) =>
      s3.headObject({ Bucket, Key, ChecksumMode: 'ENABLED' }, options).catch((error: unknown) => {
        if (codeOf(error) !== 'NotFound') throw error;
      }),
    );
    const sums = parts.map((part) => Buffer.from(part.ChecksumSHA256 ?? '', 'base64'));
    return head?.ChecksumSHA256?.split('-')[0] === checksumOf(Buffer.concat(sums));
  }

  private ask<T>(request: (s3: S3, options: { abortSignal?: AbortSignal }) => Promise<T>) {
    return this.bucket.ask((s3) => request(s3, { abortSignal: this.signal }), this.signal);
  }
}
