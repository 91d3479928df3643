import { malformed, oversized } from './errors';

/** Reads counted bytes from chunks of any size, and copies only what spans two of them. */
export class ByteStream {
  position = 0;
  private chunk: Buffer = Buffer.alloc(0);
  private used = 0;
  private ended = false;
  private readonly chunks: AsyncIterator<Uint8Array>;

  constructor(
    source: AsyncIterable<Uint8Array>,
    private readonly maxBytes: number,
  ) {
    this.chunks = source[Symbol.asyncIterator]();
  }

  /** Fails if `length` more bytes would pass the limit. */
  expect(length: number): void {
    if (this.position + length > this.maxBytes) {
      throw oversized(`is longer than ${this.maxBytes} bytes`);
    }
  }

  /** Between one and `most` bytes, or none at the end. */
  async some(most: number): Promise<Buffer> {
    while (this.used === this.chunk.length && !this.ended) {
      const next = await this.chunks.next();
      if (next.done) {
        this.ended = true;
      } else {
        this.chunk = Buffer.from(next.value.buffer, next.value.byteOffset, next.value.byteLength);
        this.used = 0;
      }
    }
    const bytes = this.chunk.subarray(this.used, this.used + most);
    this.expect(bytes.length);
    this.used += bytes.length;
    this.position += bytes.length;
    return bytes;
  }

  /** Fewer than `length` bytes only at the end. */
  async upTo(length: number): Promise<Buffer> {
    const first = await this.some(length);
    if (first.length === length) return first;
    const whole = Buffer.allocUnsafe(length);
    let filled = 0;
    for (let part = first; part.length > 0; part = await this.some(length - filled)) {
      filled += part.copy(whole, filled);
      if (filled === length) break;
    }
    return whole.subarray(0, filled);
  }

  async exactly(length: number): Promise<Buffer> {
    const bytes = await this.upTo(length);
    if (bytes.length < length) throw this.truncated();
    return bytes;
  }

  /** False if the stream ends before `position`. */
  async skipTo(position: number): Promise<boolean> {
    while (this.position < position) {
      if ((await this.some(position - this.position)).length === 0) return false;
    }
    return true;
  }

  truncated(): Error {
    return malformed(`is truncated: it stops after ${this.position} bytes`);
  }

  async close(): Promise<void> {
    if (!this.ended) await this.chunks.return?.();
  }
}
