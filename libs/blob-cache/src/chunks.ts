import { createReadStream } from 'node:fs';
import { crc32 } from 'node:zlib';
import { CHUNK_BYTES } from '@offshoot/block-client';
import {
  checkedDigest,
  describeBytes,
  MIB,
  OffshootError,
  type BlobRef,
} from '@offshoot/contracts';

/** The unit of fetching and of eviction, which is part of the files' format. */
export { CHUNK_BYTES };
export const CRC_BYTES = 4;

/**
 * Streams exactly that range of a blob, in pieces that it does not change afterwards. `fresh` says
 * that an earlier answer was damaged, so an origin that is a cache must not answer from its copy.
 */
export type Origin = (
  blob: BlobRef,
  offset: number,
  length: number,
  signal: AbortSignal,
  fresh?: boolean,
) => AsyncIterable<Uint8Array>;

/** `HEX/N`: a chunk's name, and the path of its file. */
export const chunkKey = (digest: string, chunk: number): string =>
  `${digest.slice('sha256:'.length)}/${chunk}`;

export const chunkCount = (blob: BlobRef): number => Math.ceil(blob.sizeBytes / CHUNK_BYTES);

export const chunkLength = (blob: BlobRef, chunk: number): number =>
  Math.min(CHUNK_BYTES, blob.sizeBytes - chunk * CHUNK_BYTES);

/** The end of a chunk's file. It covers the name too, so that a misplaced file is a bad one. */
export function trailer(key: string, bytes: Buffer): Buffer {
  const crc = Buffer.alloc(CRC_BYTES);
  crc.writeUInt32LE(crc32(bytes, crc32(key)));
  return crc;
}

/** The chunk in a file's content, or undefined if the file is bad. */
export function unwrap(key: string, file: Buffer, length: number): Buffer | undefined {
  if (file.length !== length + CRC_BYTES) return undefined;
  const bytes = file.subarray(0, length);
  return trailer(key, bytes).equals(file.subarray(length)) ? bytes : undefined;
}

export function checkRange(blob: BlobRef, offset: number, length: number): void {
  checkedDigest(blob.digest);
  const whole = [offset, length, blob.sizeBytes].every((n) => Number.isSafeInteger(n) && n >= 0);
  if (!whole || offset + length > blob.sizeBytes) {
    throw new OffshootError(
      'invalid_request',
      `${length} bytes at ${offset} are outside ${blob.digest}, which has ${blob.sizeBytes}`,
    );
  }
}

/** What a file is called as a blob. */
export const describeFile = (path: string): Promise<BlobRef> =>
  describeBytes(createReadStream(path, { highWaterMark: MIB }));
