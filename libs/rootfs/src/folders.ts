import { setImmediate } from 'node:timers/promises';
import { DirectoryLayout, FILE_TYPES } from './ext4/directory';
import { blocksOf, EXTENTS_FLAG, INDEX_FLAG, type Filesystem } from './ext4/filesystem';
import { BLOCK_BYTES, type ScratchDisk } from './ext4/scratch-disk';
import { FORMAT_BITS, type Inodes } from './inodes';
import { LIMITS } from './limits';
import type { Folder, Tree } from './tree';

const IMPLIED_MODE = 0o755;
const BLOCKS_BETWEEN_YIELDS = 256;

/**
 * Writes the folders that a layer changed. debugfs makes their inodes and gives them blocks, and
 * the entries are then put in those blocks from here: its commands cannot spell every name, and
 * it would search a folder from the start for each one. Made last, all folders lie side by side.
 */
export class Folders {
  private readonly layouts = new Map<number, DirectoryLayout>();

  constructor(
    private readonly fs: Filesystem,
    private readonly tree: Tree,
    private readonly inodes: Inodes,
  ) {}

  /** While debugfs runs. */
  async prepare(): Promise<void> {
    const { root } = this.tree;
    // Grows as it is walked.
    const queue = [{ folder: root, parent: root }];
    for (const { folder, parent } of queue) {
      const children = await this.tree.children(folder);
      for (const [name, child] of children) {
        if (child.kind !== 'directory' || !folder.fresh?.has(name)) continue;
        await this.settle(child);
        queue.push({ folder: child, parent: folder });
      }
      if (folder.entriesChanged) await this.layOut(folder, parent);
    }
  }

  /** Once it has ended. */
  async write(disk: ScratchDisk, signal: AbortSignal): Promise<void> {
    let written = 0;
    for (const [number, layout] of this.layouts) {
      const inode = await this.fs.inode(number);
      const blocks = [...blocksOf(inode)];
      const isFolder = (inode.mode & 0o170000) === FORMAT_BITS.directory;
      if (!isFolder || blocks.length !== layout.blockCount) {
        throw new Error(`debugfs did not make inode ${number} the folder that was asked for`);
      }
      const content = layout.encode();
      for (const [index, block] of blocks.entries()) {
        disk.write(block, content.subarray(index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES));
        if (++written % BLOCKS_BETWEEN_YIELDS === 0) await setImmediate();
        signal.throwIfAborted();
      }
    }
  }

  /** Gives a folder its inode and its attributes. */
  private async settle(folder: Folder): Promise<void> {
    // A folder of the lower layers must be read before debugfs is told to change it.
    await this.tree.children(folder);
    const isNew = folder.inode === null;
    folder.inode ??= await this.inodes.createDirectory();
    if (folder.attributes) {
      this.inodes.removeXattrs(folder.inode, folder.xattrNames);
      await this.inodes.describe(folder.inode, 'directory', folder.attributes, isNew);
    } else if (isNew) {
      this.inodes.set(folder.inode, 'mode', FORMAT_BITS.directory | IMPLIED_MODE);
    }
    await this.inodes.keepPace();
  }

  private async layOut(folder: Folder, parent: Folder): Promise<void> {
    const entries = Array.from(await this.tree.children(folder), ([name, child]) => ({
      name,
      inode: numberOf(child),
      fileType: FILE_TYPES[child.kind],
    }));
    const number = numberOf(folder);
    const layout = new DirectoryLayout(number, numberOf(parent), entries, this.fs.settings);
    this.layouts.set(number, layout);
    this.inodes.resizeDirectory(number, folder.blockCount, layout.blockCount);
    if (layout.indexed || folder.blockCount > 1) {
      this.inodes.set(number, 'flags', EXTENTS_FLAG | (layout.indexed ? INDEX_FLAG : 0));
    }
    const links = 2 + entries.filter(({ fileType }) => fileType === FILE_TYPES.directory).length;
    // One stands for more than ext4 counts.
    this.inodes.set(number, 'links_count', links > LIMITS.links ? 1 : links);
    await this.inodes.keepPace();
  }
}

function numberOf({ inode }: { inode: number | null }): number {
  if (inode === null) throw new Error('a new folder was left without an inode');
  return inode;
}
