import type { Extent, TarEntry, Timestamp } from '@offshoot/tar-reader';
import { badEntry, type Attributes } from './attributes';
import type { Debugfs } from './debugfs';
import { INLINE_BYTES, type Filesystem } from './ext4/filesystem';
import { BLOCK_BYTES, type ScratchDisk } from './ext4/scratch-disk';
import { InodeNumbers } from './inode-numbers';
import { doesNotFit, LIMITS } from './limits';
import type { Staging } from './staging';

/**
 * debugfs makes an inode only under a name. So each is made in this folder, which is linked
 * nowhere, and loses its name at once. mke2fs gives the number to lost+found, which images lack.
 */
const WORKSHOP = 11;
/** An empty file in the scratch folder. */
export const EMPTY = 'empty';

export const FORMAT_BITS = {
  fifo: 0o010000,
  char: 0o020000,
  directory: 0o040000,
  block: 0o060000,
  file: 0o100000,
  symlink: 0o120000,
} as const;
export type Kind = keyof typeof FORMAT_BITS;

/** debugfs's names for the 15 words where an inode keeps its extents, device or short target. */
const WORDS = [...Array.from({ length: 12 }, (_, index) => `${index}`), 'IND', 'DIND', 'TIND'];
const EXTENT_HEADER_WORDS = 2;
/** What ext4's 34 bits of seconds can hold. */
const EARLIEST = -(2 ** 31);
const LATEST = 2 ** 34 - 2 ** 31 - 1;

/** Makes, changes and frees inodes through debugfs, by number. No file's name is in a command. */
export class Inodes {
  private readonly numbers: InodeNumbers;
  private readonly loadedBlocks = new Set<number>();
  /** Nameless inodes that are freed at the end, once their blocks of attributes are known. */
  private readonly condemned: number[] = [];
  private contentBytes = 0;

  constructor(
    private readonly parts: {
      fs: Filesystem;
      disk: ScratchDisk;
      debugfs: Debugfs;
      staging: Staging;
      diskBytes: number;
    },
  ) {
    this.numbers = new InodeNumbers(parts.fs, WORKSHOP + 1);
  }

  /** `isNew` says that the filesystem is as mke2fs left it. */
  async begin(isNew: boolean): Promise<void> {
    await this.load(WORKSHOP);
    if (isNew) this.run(`kill_file <${WORKSHOP}>`);
    this.run(`clri <${WORKSHOP}>`);
    this.run(`seti <${WORKSHOP}>`);
    this.set(WORKSHOP, 'mode', FORMAT_BITS.directory);
    // expand_dir makes a valid block of any but the first, which a hole can do without.
    this.resizeDirectory(WORKSHOP, 0, 2);
    this.run(`punch <${WORKSHOP}> 0 0`);
    this.run(`cd <${WORKSHOP}>`);
  }

  async end(): Promise<void> {
    this.run(`punch <${WORKSHOP}> 0`);
    if (this.condemned.length > 0) await this.parts.debugfs.writeOut();
    for (const number of this.condemned) {
      // No command frees a block of attributes, so the workshop takes it as data, and drops that.
      const block = await this.parts.fs.xattrBlock(number);
      if (block !== 0) {
        this.set(WORKSHOP, 'block[0]', block);
        this.set(WORKSHOP, 'blocks', BLOCK_BYTES / 512);
        this.run(`punch <${WORKSHOP}> 0`);
      }
      this.free(number, false);
      await this.keepPace();
    }
    this.run(`clri <${WORKSHOP}>`);
    this.run(`freei <${WORKSHOP}>`);
  }

  /** Makes anything but a folder, with one link, and returns its number. */
  async create(kind: Kind, entry: TarEntry, attributes: Attributes): Promise<number> {
    const inline = inlineBytes(kind, entry);
    const number = await this.allocate();
    const source = inline ? EMPTY : await this.stageContent(entry);
    this.parts.debugfs.run(`write ${source} x`, number);
    this.run('unlink x');
    if (inline) {
      this.set(number, 'flags', 0);
      const words = Buffer.concat([inline], INLINE_BYTES);
      WORDS.forEach((word, index) => {
        const value = words.readUInt32LE(index * 4);
        if (value !== 0 || index < EXTENT_HEADER_WORDS) this.set(number, `block[${word}]`, value);
      });
      if (kind === 'symlink') this.set(number, 'size', inline.length);
    } else if (entry.sparse) {
      this.set(number, 'size', entry.sizeBytes);
    }
    await this.describe(number, kind, attributes, true);
    return number;
  }

  /** Makes a folder of one block, whose entries are still to be written. */
  async createDirectory(): Promise<number> {
    const number = await this.allocate();
    this.run('mkdir x');
    this.run('unlink x');
    return number;
  }

  resizeDirectory(number: number, fromBlocks: number, toBlocks: number): void {
    for (let count = fromBlocks; count < toBlocks; count++) this.run(`expand_dir <${number}>`);
    if (toBlocks < fromBlocks) {
      this.run(`punch <${number}> ${toBlocks}`);
      this.set(number, 'size', toBlocks * BLOCK_BYTES);
    }
  }

  /** `isNew` spares the commands that would set a field to the zero it holds. */
  async describe(number: number, kind: Kind, what: Attributes, isNew: boolean): Promise<void> {
    this.set(number, 'mode', FORMAT_BITS[kind] | what.mode);
    if (what.uid !== 0 || !isNew) this.set(number, 'uid', what.uid);
    if (what.gid !== 0 || !isNew) this.set(number, 'gid', what.gid);
    const { low, extra } = encodeTime(what.mtime);
    this.run(`sif <${number}> mtime @${low}`);
    if (extra !== 0 || low >= 2 ** 31 || !isNew) this.set(number, 'mtime_extra', extra);
    for (const [name, data] of what.xattrs) {
      const file = await this.parts.staging.stage([{ offset: 0, data }], data.length);
      this.run(`ea_set -f ${file} <${number}> ${quoted(name)}`);
    }
  }

  removeXattrs(number: number, names: string[]): void {
    for (const name of names) this.run(`ea_rm <${number}> ${quoted(name)}`);
  }

  free(number: number, mayHaveXattrBlock: boolean): void {
    if (mayHaveXattrBlock) {
      this.condemned.push(number);
    } else {
      this.set(number, 'links_count', 0);
      this.run(`kill_file <${number}>`);
      this.numbers.free(number);
    }
  }

  set(number: number, field: string, value: number): void {
    this.run(`sif <${number}> ${field} ${value}`);
  }

  /** Call it between steps of any long run of them. */
  keepPace(): Promise<void> {
    return this.parts.staging.keepPace();
  }

  private run(command: string): void {
    this.parts.debugfs.run(command);
  }

  private async allocate(): Promise<number> {
    const number = this.numbers.take();
    if (number === null) {
      throw doesNotFit(`more than ${this.parts.fs.inodeCount} files`, this.parts.diskBytes);
    }
    await this.load(number);
    return number;
  }

  /** debugfs rewrites an inode's whole block, so its neighbours must be there. */
  private async load(number: number): Promise<void> {
    const { block } = this.parts.fs.locate(number);
    if (this.loadedBlocks.has(block)) return;
    await this.parts.disk.read(block);
    this.loadedBlocks.add(block);
  }

  private async stageContent(entry: TarEntry): Promise<string> {
    const { staging, diskBytes } = this.parts;
    if (entry.type === 'symlink') {
      return staging.stage([{ offset: 0, data: entry.linkName }], entry.linkName.length);
    }
    const bytes = blockBytes(entry.sparse ?? [{ offset: 0, length: entry.storedBytes }]);
    this.contentBytes += bytes;
    if (this.contentBytes > diskBytes || entry.sizeBytes > LIMITS.fileBytes) {
      throw doesNotFit('the files', diskBytes);
    }
    return bytes === 0 ? EMPTY : staging.stage(entry.content(), bytes);
  }
}

/** The size of the blocks that `extents` touch. */
function blockBytes(extents: Extent[]): number {
  let blocks = 0;
  let end = 0;
  for (const { offset, length } of extents) {
    const first = Math.max(end, Math.floor(offset / BLOCK_BYTES));
    end = Math.ceil((offset + length) / BLOCK_BYTES);
    blocks += end - first;
  }
  return blocks * BLOCK_BYTES;
}

/** What the inode holds in place of extents; null if it has them. */
function inlineBytes(kind: Kind, entry: TarEntry): Buffer | null {
  if (kind === 'file') return null;
  if (kind === 'symlink') return entry.linkName.length < INLINE_BYTES ? entry.linkName : null;
  const { devMajor: major, devMinor: minor } = entry;
  if (major >= 2 ** 12 || minor >= 2 ** 20) {
    throw badEntry(entry, 'has a device number that Linux cannot hold');
  }
  const bytes = Buffer.alloc(8);
  if (major < 256 && minor < 256) bytes.writeInt32LE((major << 8) | minor, 0);
  else bytes.writeInt32LE((minor & 0xff) | (major << 8) | ((minor & ~0xff) << 12), 4);
  return bytes;
}

/** Signed 32-bit seconds; then the nanoseconds, above two bits that count spans of 2^32 seconds. */
function encodeTime({ seconds, nanos }: Timestamp): { low: number; extra: number } {
  const clamped = Math.min(Math.max(seconds, EARLIEST), LATEST);
  return { low: clamped >>> 0, extra: nanos * 4 + (clamped - (clamped | 0)) / 2 ** 32 };
}

/** For an attribute's name, which starts with its namespace and holds no line break. */
function quoted(name: string): string {
  return `"${name.replaceAll('"', '""')}"`;
}
