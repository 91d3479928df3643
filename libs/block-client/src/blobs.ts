import { BlockdError } from './errors';
import type { BlobRef } from './types';

/** The unit in which blobs are cached and supplied. */
export const CHUNK_BYTES = 128 * 1024;

/** The name under which a blob is valid wherever a sealed layer's path is. */
export function blobPath({ digest, sizeBytes }: BlobRef): string {
  const hex = /^sha256:([0-9a-f]{64})$/.exec(digest)?.[1];
  if (!hex || !Number.isSafeInteger(sizeBytes) || sizeBytes < 0) {
    throw new BlockdError('invalid', `${digest} of ${sizeBytes} bytes does not name a blob`);
  }
  return `blob:${hex}:${sizeBytes}`;
}

/** Where blockd gets the bytes of blob layers. */
export interface BlobSupplier {
  /**
   * Chunk N of a blob is the file `${dir}/${HEX}/${N}`: the blob's bytes from N * CHUNK_BYTES (the
   * last chunk is shorter), then zlib's CRC-32 of the text `${HEX}/${N}` followed by those bytes,
   * as 4 bytes, little-endian. Files appear by rename, unsynced, and may vanish at any time.
   * blockd reads and checks them itself.
   */
  readonly dir: string;
  /**
   * Called when that file is missing or bad. `damaged` says that the file is bad, or that the
   * chunk failed ZFile's own checksum, so no cached copy will do. Resolves with the chunk's
   * bytes, without the CRC. It may take minutes.
   */
  supply(blob: BlobRef, chunk: number, damaged: boolean): Promise<Buffer>;
  /** Reports the chunks that were read, in batches, for recency. */
  touched(digest: string, chunks: number[]): void;
}
