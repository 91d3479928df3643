import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { describeBytes, OffshootError } from '@offshoot/contracts';
import type { Source } from './object-store';

const READ_BYTES = 512 * 1024;

export async function fileSource(path: string): Promise<Source> {
  const whole = await describeBytes(createReadStream(path, { highWaterMark: READ_BYTES }));
  return {
    sizeBytes: whole.sizeBytes,
    sha256: whole.digest,
    read: (start, length, signal) =>
      createReadStream(path, { start, end: start + length - 1, highWaterMark: READ_BYTES, signal }),
  };
}

/** Reads a source once, from its start, and holds it to its size and digest. */
export class SourceReader {
  private readonly hash = createHash('sha256');
  private offset = 0;

  constructor(
    private readonly key: string,
    private readonly source: Source,
    private readonly signal?: AbortSignal,
  ) {
    if (!Number.isSafeInteger(source.sizeBytes) || source.sizeBytes < 0) {
      throw new RangeError(`${source.sizeBytes} is not a size`);
    }
  }

  get leftBytes(): number {
    return this.source.sizeBytes - this.offset;
  }

  async *pieces(length: number): AsyncIterable<Uint8Array> {
    this.signal?.throwIfAborted();
    if (length === 0) return;
    const end = this.offset + length;
    for await (const piece of this.source.read(this.offset, length, this.signal)) {
      this.signal?.throwIfAborted();
      this.offset += piece.length;
      if (this.offset > end) break;
      this.hash.update(piece);
      yield piece;
    }
    if (this.offset !== end) throw this.mismatch('size');
  }

  /** Copies, so a source may use its buffer again. */
  async take(length: number): Promise<Buffer> {
    const bytes = Buffer.allocUnsafe(length);
    let filled = 0;
    for await (const piece of this.pieces(length)) {
      bytes.set(piece, filled);
      filled += piece.length;
    }
    return bytes;
  }

  /** Call it once, after the last byte. */
  verify(): void {
    if (this.hash.digest('hex') !== this.source.sha256.replace(/^sha256:/, '')) {
      throw this.mismatch('digest');
    }
  }

  private mismatch(what: string): OffshootError {
    return new OffshootError('corrupt', `the bytes for ${this.key} do not match their ${what}`);
  }
}
