import { Recency } from './recency';

/** What a name can take in a folder whose blocks are half empty, with room to spare. */
const CHUNK_NAME_BYTES = 64;
const FOLDER_NAME_BYTES = 256;

interface Folder {
  chunks: number;
  /** A folder's own blocks, which a filesystem does not give back until the folder goes. */
  bytes: number;
}

export const folderOf = (key: string): string => key.slice(0, key.indexOf('/'));

/** Which chunk files exist, and an upper bound on the blocks that they and their folders take. */
export class Ledger {
  readonly recency = new Recency();
  private readonly chunks = new Map<string, number>();
  private readonly folders = new Map<string, Folder>();
  private total: number;

  constructor(
    private readonly blockBytes: number,
    /** The blocks of the top folder. */
    private rootBytes: number,
  ) {
    // One more block is for the folder around it, whose one entry names the format.
    this.total = rootBytes + blockBytes;
  }

  get bytes(): number {
    return this.total;
  }

  has(key: string): boolean {
    return this.chunks.has(key);
  }

  /** Charges for a file, and for its folder, which takes `folderBytes` at least. */
  add(key: string, fileBytes: number, folderBytes = 0): void {
    const bytes = this.inBlocks(fileBytes);
    const name = folderOf(key);
    const folder = this.folders.get(name) ?? { chunks: 0, bytes: 0 };
    this.folders.set(name, folder);
    this.chunks.set(key, bytes);
    folder.chunks++;

    const before = folder.bytes + this.rootBytes;
    const names = this.listBytes(folder.chunks * CHUNK_NAME_BYTES);
    folder.bytes = Math.max(folder.bytes, folderBytes, names);
    const folderNames = this.listBytes(this.folders.size * FOLDER_NAME_BYTES);
    this.rootBytes = Math.max(this.rootBytes, folderNames);
    this.total += bytes + folder.bytes + this.rootBytes - before;
  }

  /** True if that was the last chunk of its folder, which is charged until `removeFolder`. */
  remove(key: string): boolean {
    const [bytes, folder] = [this.chunks.get(key), this.folders.get(folderOf(key))];
    if (bytes === undefined || !folder) return false;
    this.chunks.delete(key);
    this.recency.delete(key);
    this.total -= bytes;
    return --folder.chunks === 0;
  }

  removeFolder(name: string): void {
    this.total -= this.folders.get(name)?.bytes ?? 0;
    this.folders.delete(name);
  }

  private inBlocks(bytes: number): number {
    return Math.ceil(bytes / this.blockBytes) * this.blockBytes;
  }

  /** A folder that outgrows one block gets an index block too. */
  private listBytes(nameBytes: number): number {
    return this.inBlocks(nameBytes) + (nameBytes > this.blockBytes ? this.blockBytes : 0);
  }
}
