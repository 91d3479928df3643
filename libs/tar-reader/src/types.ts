export type EntryType = 'file' | 'directory' | 'symlink' | 'hardlink' | 'char' | 'block' | 'fifo';

export interface Timestamp {
  /** Since 1970, and negative before it. */
  seconds: number;
  /** Added to `seconds`, so never negative. */
  nanos: number;
}

export interface Extent {
  offset: number;
  length: number;
}

/** Bytes of a file, and where in the file they belong. */
export interface Piece {
  offset: number;
  data: Buffer;
}

export interface TarEntry {
  type: EntryType;
  /** As stored: it may be absolute, or hold `..`. Never empty, and free of NUL. */
  name: Buffer;
  /** The target of a link; otherwise empty. */
  linkName: Buffer;
  /** Permissions, with the setuid, setgid and sticky bits. */
  mode: number;
  uid: number;
  gid: number;
  mtime: Timestamp;
  devMajor: number;
  devMinor: number;
  /** A key is the name's bytes, as latin1. */
  xattrs: Map<string, Buffer>;
  /** A file's length, holes included; otherwise 0. */
  sizeBytes: number;
  /** The parts of a sparse file that are stored, in order. Null unless the file is sparse. */
  sparse: Extent[] | null;
  /** Where the stored bytes start in the archive. */
  dataOffset: number;
  storedBytes: number;
  /** The stored bytes. Works until the next entry is asked for, which skips what is unread. */
  content(): AsyncIterable<Piece>;
}

export interface TarOptions {
  /** A longer archive is `too_large`, as soon as a header announces it. No limit by default. */
  maxBytes?: number;
  /** Accepts an archive that stops after an entry's last byte, as some image builders write. */
  endMarkerOptional?: boolean;
}
