import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { readTar } from '@offshoot/tar-reader';
import { Changeset } from './changeset';
import { Debugfs } from './debugfs';
import { Filesystem } from './ext4/filesystem';
import { ScratchDisk, type ReadDisk } from './ext4/scratch-disk';
import { Folders } from './folders';
import { EMPTY, Inodes } from './inodes';
import { Budget, LIMITS } from './limits';
import { makeFilesystem } from './make-filesystem';
import { Staging } from './staging';
import { Tree } from './tree';

const IMAGE = 'disk';
/** The longest run of entries before the rest of the process gets a turn. */
const TURN_MS = 10;

export interface LayerJob {
  /** A plain tar, which is read to its end. */
  tar: AsyncIterable<Uint8Array>;
  /** The disk that `base` or earlier layers of this function make up. Null starts a new filesystem. */
  lower: ReadDisk | null;
  diskBytes: number;
  /** An empty folder, which the caller removes. */
  dir: string;
  signal: AbortSignal;
}

/**
 * Applies an OCI layer to an ext4 disk, with no privilege and no mount. Returns the path of a
 * sparse file of `diskBytes`, in which a hole means "as in `lower`". Equal input gives equal bytes.
 * A bad layer is `invalid_image`, and one that does not fit is `too_large`. No process outlives it.
 */
export async function applyLayer(job: LayerJob): Promise<string> {
  const { lower, diskBytes, dir, signal } = job;
  const path = join(dir, IMAGE);
  const disk = new ScratchDisk(path, diskBytes, lower);
  try {
    if (!lower) await makeFilesystem(dir, IMAGE, diskBytes, signal);
    const fs = await Filesystem.open(disk);
    await writeFile(join(dir, EMPTY), '');
    signal.throwIfAborted();
    const debugfs = new Debugfs(dir, IMAGE, diskBytes, signal);
    try {
      await edit(job, fs, disk, debugfs);
    } finally {
      await debugfs.stop();
    }
    return path;
  } finally {
    disk.close();
  }
}

async function edit(
  { tar, lower, diskBytes, dir, signal }: LayerJob,
  fs: Filesystem,
  disk: ScratchDisk,
  debugfs: Debugfs,
): Promise<void> {
  const inodes = new Inodes({ fs, disk, debugfs, staging: new Staging(dir, debugfs), diskBytes });
  const budget = new Budget();
  const tree = new Tree(fs, inodes, budget);
  const rootEntries = await tree.children(tree.root);
  await inodes.begin(!lower);
  if (!lower) {
    rootEntries.delete('lost+found');
    tree.root.entriesChanged = true;
  }

  const changeset = new Changeset(tree, inodes, budget);
  // The layer's digest is what proves it whole, and some builders write no end marker.
  const options = { maxBytes: diskBytes + LIMITS.headerBytes, endMarkerOptional: true };
  let turnEnds = performance.now() + TURN_MS;
  for await (const entry of readTar(tar, options)) {
    await changeset.apply(entry);
    await inodes.keepPace();
    if (performance.now() > turnEnds) {
      await setImmediate();
      turnEnds = performance.now() + TURN_MS;
    }
  }
  await changeset.end();

  for (const leaf of tree.relinked) {
    inodes.set(leaf.inode, 'links_count', (await tree.details(leaf)).links);
    await inodes.keepPace();
  }
  const folders = new Folders(fs, tree, inodes);
  await folders.prepare();
  await inodes.end();
  await debugfs.finish();
  disk.detach();
  await folders.write(disk, signal);
}
