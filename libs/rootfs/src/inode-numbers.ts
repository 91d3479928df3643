import type { Filesystem } from './ext4/filesystem';

/**
 * Foretells the inode that libext2fs allocates next, so that commands can name it without waiting
 * for an answer. From a folder in the first group, that is always the lowest free one.
 */
export class InodeNumbers {
  private readonly bitmaps: (Buffer | null)[];
  /** All below it are in use. */
  private lowest: number;

  constructor(
    private readonly fs: Filesystem,
    first: number,
  ) {
    this.bitmaps = fs.inodeBitmaps.map((bitmap) => bitmap && Buffer.from(bitmap));
    this.lowest = first;
  }

  /** Null if none is left. */
  take(): number | null {
    while (this.lowest <= this.fs.inodeCount) {
      const { bitmap, at, mask } = this.bit(this.lowest++);
      const byte = bitmap.readUInt8(at);
      if (byte & mask) continue;
      bitmap.writeUInt8(byte | mask, at);
      return this.lowest - 1;
    }
    return null;
  }

  free(number: number): void {
    const { bitmap, at, mask } = this.bit(number);
    bitmap.writeUInt8(bitmap.readUInt8(at) & ~mask, at);
    this.lowest = Math.min(this.lowest, number);
  }

  private bit(number: number): { bitmap: Buffer; at: number; mask: number } {
    const { inodesPerGroup } = this.fs;
    const index = (number - 1) % inodesPerGroup;
    const group = (number - 1 - index) / inodesPerGroup;
    const bitmap = (this.bitmaps[group] ??= Buffer.alloc(inodesPerGroup / 8));
    return { bitmap, at: index >> 3, mask: 1 << (index & 7) };
  }
}
