import { crc32c } from './checksum';
import { decodeEntries, type DirectoryEntry, type DirectorySettings } from './directory';
import { BLOCK_BYTES, type ScratchDisk } from './scratch-disk';

export const ROOT_INODE = 2;
export const EXTENTS_FLAG = 0x80000;
export const INDEX_FLAG = 0x1000;
/** A shorter target is kept in the inode, where a file has its extents. */
export const INLINE_BYTES = 60;

const INODE_BYTES = 256;
const DESCRIPTOR_BYTES = 64;
const INODES_UNUSED = 1;
const BLOCKS_UNUSED = 2;
const XATTR_BLOCK_AT = 104;
const XATTR_MAGIC = 0xea020000;
const XATTR_PREFIXES: Record<number, string> = {
  1: 'user.',
  2: 'system.posix_acl_access',
  3: 'system.posix_acl_default',
  4: 'trusted.',
  6: 'security.',
};

export interface Inode {
  mode: number;
  links: number;
  sizeBytes: number;
  xattrNames: string[];
  /** Whether it has a block for attributes, which may be empty. */
  hasXattrBlock: boolean;
  /** In the file's order. */
  extents: { block: number; count: number }[];
  inline: Buffer;
}

/**
 * Reads an ext4 that `makeFilesystem` or set-up made and only `applyLayer` has changed. So its
 * geometry is known, its block numbers fit 32 bits, and no image's author laid anything out in it.
 */
export class Filesystem {
  readonly inodeCount: number;
  readonly inodesPerGroup: number;
  readonly settings: DirectorySettings;
  /** For each group; null where no inode is in use. */
  readonly inodeBitmaps: (Buffer | null)[] = [];
  private readonly inodeTables: number[] = [];

  private constructor(
    private readonly disk: ScratchDisk,
    superblock: Buffer,
  ) {
    if (superblock.readUInt16LE(56) !== 0xef53) throw new Error('the lower layers hold no ext4');
    this.inodeCount = superblock.readUInt32LE(0);
    this.inodesPerGroup = superblock.readUInt32LE(40);
    const seedWord = (index: number) => superblock.readInt32LE(236 + index * 4);
    this.settings = {
      checksumSeed: crc32c(~0, superblock.subarray(104, 120)),
      seed: [seedWord(0), seedWord(1), seedWord(2), seedWord(3)],
      signed: (superblock.readUInt32LE(352) & 2) === 0,
    };
  }

  /** Reads all that debugfs does when it opens the disk: superblock, descriptors and bitmaps. */
  static async open(disk: ScratchDisk): Promise<Filesystem> {
    const fs = new Filesystem(disk, (await disk.read(0)).subarray(1024));
    for (let group = 0; group < fs.inodeCount / fs.inodesPerGroup; group++) {
      const at = group * DESCRIPTOR_BYTES;
      const descriptor = (await disk.read(1 + Math.floor(at / BLOCK_BYTES))).subarray(
        at % BLOCK_BYTES,
      );
      const flags = descriptor.readUInt16LE(18);
      if (!(flags & BLOCKS_UNUSED)) await disk.read(descriptor.readUInt32LE(0));
      const used = !(flags & INODES_UNUSED);
      fs.inodeBitmaps.push(used ? await disk.read(descriptor.readUInt32LE(4)) : null);
      fs.inodeTables.push(descriptor.readUInt32LE(8));
    }
    return fs;
  }

  /** The block of the inode table that holds an inode, and its place there. */
  locate(number: number): { block: number; at: number } {
    const table = this.inodeTables[Math.floor((number - 1) / this.inodesPerGroup)];
    if (table === undefined) throw new Error(`there is no inode ${number}`);
    const at = ((number - 1) % this.inodesPerGroup) * INODE_BYTES;
    return { block: table + Math.floor(at / BLOCK_BYTES), at: at % BLOCK_BYTES };
  }

  /** Reads all that debugfs needs to change or free the inode: its extent tree and attributes. */
  async inode(number: number): Promise<Inode> {
    const raw = await this.raw(number);
    const xattrBlock = raw.readUInt32LE(XATTR_BLOCK_AT);
    const inline = raw.subarray(40, 40 + INLINE_BYTES);
    const inode: Inode = {
      mode: raw.readUInt16LE(0),
      links: raw.readUInt16LE(26),
      sizeBytes: raw.readUInt32LE(4) + raw.readUInt32LE(108) * 2 ** 32,
      xattrNames: [],
      hasXattrBlock: xattrBlock !== 0,
      extents: [],
      inline,
    };
    if (raw.readUInt32LE(32) & EXTENTS_FLAG) await this.readExtents(inline, inode.extents);
    const spare = raw.subarray(128 + raw.readUInt16LE(128));
    if (spare.readUInt32LE(0) === XATTR_MAGIC) inode.xattrNames.push(...names(spare.subarray(4)));
    if (xattrBlock)
      inode.xattrNames.push(...names((await this.disk.read(xattrBlock)).subarray(32)));
    return inode;
  }

  /** Zero if it has none. Reads nothing but the inode. */
  async xattrBlock(number: number): Promise<number> {
    return (await this.raw(number)).readUInt32LE(XATTR_BLOCK_AT);
  }

  async entries(directory: Inode): Promise<DirectoryEntry[]> {
    const entries: DirectoryEntry[] = [];
    for (const block of blocksOf(directory)) {
      entries.push(...decodeEntries(await this.disk.read(block)));
    }
    return entries;
  }

  /** Bytes, as latin1. */
  async target(symlink: Inode): Promise<string> {
    const [block] = blocksOf(symlink);
    const bytes = block === undefined ? symlink.inline : await this.disk.read(block);
    return bytes.toString('latin1', 0, symlink.sizeBytes);
  }

  private async raw(number: number): Promise<Buffer> {
    const { block, at } = this.locate(number);
    return (await this.disk.read(block)).subarray(at, at + INODE_BYTES);
  }

  private async readExtents(node: Buffer, extents: Inode['extents']): Promise<void> {
    const isLeaf = node.readUInt16LE(6) === 0;
    for (let index = 1; index <= node.readUInt16LE(2); index++) {
      const at = index * 12;
      if (isLeaf)
        extents.push({ block: node.readUInt32LE(at + 8), count: node.readUInt16LE(at + 4) });
      else await this.readExtents(await this.disk.read(node.readUInt32LE(at + 4)), extents);
    }
  }
}

export function* blocksOf({ extents }: Inode): Generator<number, void> {
  for (const { block, count } of extents) {
    for (let index = 0; index < count; index++) yield block + index;
  }
}

function* names(table: Buffer): Generator<string> {
  for (let at = 0; at + 16 <= table.length && table.readUInt32LE(at) !== 0;) {
    const length = table.readUInt8(at);
    const prefix = XATTR_PREFIXES[table.readUInt8(at + 1)] ?? '';
    yield prefix + table.toString('latin1', at + 16, at + 16 + length);
    at += 16 + ((length + 3) & ~3);
  }
}
