import { crc32c } from './checksum';
import { nameHash, type HashSettings } from './name-hash';
import { BLOCK_BYTES } from './scratch-disk';

/** The codes that directory entries give the types of file. */
export const FILE_TYPES = {
  file: 1,
  directory: 2,
  char: 3,
  block: 4,
  fifo: 5,
  symlink: 7,
} as const;

export interface DirectoryEntry {
  /** Bytes, as latin1. */
  name: string;
  inode: number;
  fileType: number;
}

export interface DirectorySettings extends HashSettings {
  checksumSeed: number;
}

/** A leaf ends with a false entry that holds its checksum. */
const LEAF_BYTES = BLOCK_BYTES - 12;
const ROOT_TABLE_AT = 32;
const NODE_TABLE_AT = 8;
/** An index block ends with 8 bytes for its checksum. */
const tableLimit = (tableAt: number) => (BLOCK_BYTES - tableAt - 8) / 8;
const HALF_MD4 = 1;

const entryBytes = (name: string) => 8 + ((name.length + 3) & ~3);

/** The entries in one block, but for `.` and `..`. An index block has none. */
export function* decodeEntries(block: Buffer): Generator<DirectoryEntry> {
  for (let at = 0; at < BLOCK_BYTES;) {
    const inode = block.readUInt32LE(at);
    const length = block.readUInt16LE(at + 4);
    if (length < 12) throw new Error('a directory of a lower layer is damaged');
    const name = block.toString('latin1', at + 8, at + 8 + block.readUInt8(at + 6));
    if (inode !== 0 && name !== '.' && name !== '..') {
      yield { name, inode, fileType: block.readUInt8(at + 7) };
    }
    at += length;
  }
}

/** Where a run of hashes starts, and the directory's block that covers it. */
interface Pointer {
  hash: number;
  block: number;
}

/** A directory's content: one plain block if that holds it, and otherwise a hash tree. */
export class DirectoryLayout {
  readonly indexed: boolean;
  readonly blockCount: number;
  private readonly leaves: { hash: number; entries: DirectoryEntry[] }[] = [];
  private readonly dots: DirectoryEntry[];

  constructor(
    private readonly inode: number,
    parent: number,
    private readonly entries: DirectoryEntry[],
    private readonly settings: DirectorySettings,
  ) {
    this.dots = [
      { name: '.', inode, fileType: FILE_TYPES.directory },
      { name: '..', inode: parent, fileType: FILE_TYPES.directory },
    ];
    this.indexed = entries.reduce((sum, { name }) => sum + entryBytes(name), 24) > LEAF_BYTES;
    if (this.indexed) this.fillLeaves();
    const { length } = this.leaves;
    const nodes = length > tableLimit(ROOT_TABLE_AT) ? length / tableLimit(NODE_TABLE_AT) : 0;
    this.blockCount = 1 + length + Math.ceil(nodes);
  }

  /** All its blocks: the first, the leaves, and then the index's inner nodes. */
  encode(): Buffer {
    const content = Buffer.alloc(this.blockCount * BLOCK_BYTES);
    const block = (index: number) =>
      content.subarray(index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES);
    // The inode's number, and its generation, which libext2fs leaves at zero.
    const identity = Buffer.alloc(8);
    identity.writeUInt32LE(this.inode);
    const seed = crc32c(this.settings.checksumSeed, identity);
    if (!this.indexed) {
      writeLeaf(content, [...this.dots, ...this.entries], seed);
      return content;
    }
    let pointers = this.leaves.map(({ hash, entries }, index) => {
      writeLeaf(block(index + 1), entries, seed);
      return { hash, block: index + 1 };
    });
    const deep = pointers.length > tableLimit(ROOT_TABLE_AT);
    if (deep) {
      const nodes: Pointer[] = [];
      for (let at = 0; at < pointers.length; at += tableLimit(NODE_TABLE_AT)) {
        const children = pointers.slice(at, at + tableLimit(NODE_TABLE_AT));
        const index = 1 + pointers.length + nodes.length;
        block(index).writeUInt16LE(BLOCK_BYTES, 4);
        writeTable(block(index), NODE_TABLE_AT, children, seed);
        nodes.push({ hash: children[0]?.hash ?? 0, block: index });
      }
      pointers = nodes;
    }
    writeEntries(content, this.dots, BLOCK_BYTES);
    content.set([HALF_MD4, 8, deep ? 1 : 0], 28);
    writeTable(block(0), ROOT_TABLE_AT, pointers, seed);
    return content;
  }

  private fillLeaves(): void {
    const hashed = this.entries.map((entry) => ({
      entry,
      hash: nameHash(entry.name, this.settings),
    }));
    hashed.sort((a, b) => a.hash - b.hash);
    let entries: DirectoryEntry[] = [];
    let room = 0;
    let previous = -1;
    for (const { entry, hash } of hashed) {
      if (entryBytes(entry.name) > room) {
        entries = [];
        room = LEAF_BYTES;
        // An odd hash says that the leaf before ends with names of the same hash.
        this.leaves.push({ hash: hash === previous ? hash + 1 : hash, entries });
      }
      entries.push(entry);
      room -= entryBytes(entry.name);
      previous = hash;
    }
  }
}

/** The last entry stretches to `end`. */
function writeEntries(block: Buffer, entries: DirectoryEntry[], end: number): void {
  let at = 0;
  entries.forEach(({ name, inode, fileType }, index) => {
    const length = index === entries.length - 1 ? end - at : entryBytes(name);
    block.writeUInt32LE(inode, at);
    block.writeUInt16LE(length, at + 4);
    block.writeUInt8(name.length, at + 6);
    block.writeUInt8(fileType, at + 7);
    block.write(name, at + 8, 'latin1');
    at += length;
  });
}

function writeLeaf(block: Buffer, entries: DirectoryEntry[], seed: number): void {
  writeEntries(block, entries, LEAF_BYTES);
  block.writeUInt16LE(12, LEAF_BYTES + 4);
  block.writeUInt8(0xde, LEAF_BYTES + 7);
  block.writeUInt32LE(crc32c(seed, block.subarray(0, LEAF_BYTES)), BLOCK_BYTES - 4);
}

function writeTable(block: Buffer, at: number, pointers: Pointer[], seed: number): void {
  pointers.forEach((pointer, index) => {
    block.writeUInt32LE(pointer.hash, at + index * 8);
    block.writeUInt32LE(pointer.block, at + index * 8 + 4);
  });
  // The first hash is implied, and its place holds the table's limit and count.
  block.writeUInt16LE(tableLimit(at), at);
  block.writeUInt16LE(pointers.length, at + 2);
  const used = crc32c(seed, block.subarray(0, at + pointers.length * 8));
  block.writeUInt32LE(crc32c(used, Buffer.alloc(8)), BLOCK_BYTES - 4);
}
