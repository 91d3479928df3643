import { closeSync, ftruncateSync, openSync, readSync, writeSync } from 'node:fs';
import { LRUCache } from 'lru-cache';

export const BLOCK_BYTES = 4096;
const WINDOW_BLOCKS = 16;
const CACHED_WINDOWS = 256;

/** Reads up to 64 KiB of a disk. */
export type ReadDisk = (offset: number, length: number) => Promise<Buffer>;

/** `writeSync` may stop short, as when the disk fills; the next call then says why. */
export function writeAll(fd: number, bytes: Buffer, position: number): void {
  for (let done = 0; done < bytes.length;) {
    done += writeSync(fd, bytes, done, bytes.length - done, position + done);
  }
}

/**
 * The sparse file that debugfs works on. It starts as one hole, and a block of the lower layers is
 * copied in when it is first read here. So whatever debugfs will read must be read here before.
 */
export class ScratchDisk {
  private readonly fd: number;
  private readonly present = new Set<number>();
  private readonly windows = new LRUCache<number, Buffer>({ max: CACHED_WINDOWS });

  constructor(
    path: string,
    private readonly diskBytes: number,
    private lower: ReadDisk | null,
  ) {
    this.fd = openSync(path, 'wx+', 0o600);
    try {
      ftruncateSync(this.fd, diskBytes);
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Calls must not overlap. */
  async read(block: number): Promise<Buffer> {
    if (this.lower && !this.present.has(block)) {
      const bytes = await this.readLower(this.lower, block);
      this.write(block, bytes);
      this.present.add(block);
      return bytes;
    }
    const bytes = Buffer.alloc(BLOCK_BYTES);
    readSync(this.fd, bytes, 0, BLOCK_BYTES, block * BLOCK_BYTES);
    return bytes;
  }

  write(block: number, bytes: Buffer): void {
    writeAll(this.fd, bytes, block * BLOCK_BYTES);
  }

  /** Copies nothing more, so that reading what debugfs wrote does not overwrite it. */
  detach(): void {
    this.lower = null;
  }

  close(): void {
    closeSync(this.fd);
  }

  private async readLower(lower: ReadDisk, block: number): Promise<Buffer> {
    const first = block - (block % WINDOW_BLOCKS);
    let window = this.windows.get(first);
    if (!window) {
      const offset = first * BLOCK_BYTES;
      window = await lower(offset, Math.min(WINDOW_BLOCKS * BLOCK_BYTES, this.diskBytes - offset));
      this.windows.set(first, window);
    }
    return window.subarray((block - first) * BLOCK_BYTES, (block - first + 1) * BLOCK_BYTES);
  }
}
