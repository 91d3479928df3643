import type { Readable } from 'node:stream';
import type { FileEntry } from '@offshoot/sdk';

export type Entry = Pick<FileEntry, 'name' | 'type' | 'mode' | 'sizeBytes' | 'symlinkTarget'>;

/** The files on one side of a copy. */
export interface Tree {
  /** Whether its links may come from the other side, and must not be trusted with a write. */
  readonly guardsLinks: boolean;
  /** Null if nothing is there. */
  stat(path: string, follow: boolean): Promise<Entry | null>;
  list(folder: string): AsyncIterable<Entry>;
  read(path: string): Promise<Readable>;
  /** Replaces a file once `content` is whole. */
  write(path: string, entry: Entry, content: Readable): Promise<void>;
  /** Replaces anything but a folder. */
  link(path: string, target: string): Promise<void>;
  /** Makes a folder, unless one is there. The returned step is run when it has been filled. */
  makeFolder(path: string, mode: number): Promise<() => Promise<void>>;
}
