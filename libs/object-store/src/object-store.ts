/** Bytes that can be read again, in any order, and whose digest is known beforehand. */
export interface Source {
  sizeBytes: number;
  /** Of all the bytes, in hex. A digest's `sha256:` before it is allowed. */
  sha256: string;
  /** Yields exactly `length` bytes, at least one. What it throws reaches the caller unchanged. */
  read(offset: number, length: number, signal?: AbortSignal): AsyncIterable<Uint8Array>;
}

export interface ObjectInfo {
  key: string;
  sizeBytes: number;
  /** By the store's clock. On AWS, an object that came in parts dates from its upload's start. */
  modifiedAt: Date;
}

/**
 * Keys are names of letters, digits, `.`, `_` and `-`, joined by `/`. Every call may be repeated.
 * Of two writers of one key, one wins whole. A store's failure is an `OffshootError`:
 * `unavailable`, `no_space`, `corrupt` or `permission_denied`.
 */
export interface ObjectStore {
  /** Fails if the store cannot be listed; where waiting cannot help, `retryable` is false. */
  check(): Promise<void>;
  /** Stores the whole object durably, or nothing. */
  put(key: string, body: Uint8Array): Promise<void>;
  /** As `put`, for a file of any size. The file is copied, and must not change meanwhile. */
  putFile(key: string, path: string): Promise<void>;
  /**
   * As `put`, in bounded memory. Bytes that do not match the source's size and digest are `corrupt`
   * and never appear. S3 keeps the parts of an interrupted call: the next one, from any process,
   * reads the whole source again for its digest, but sends only what is missing.
   */
  putFrom(key: string, source: Source, signal?: AbortSignal): Promise<void>;
  /** Null if there is no such object. */
  get(key: string): Promise<Buffer | null>;
  /**
   * Streams `length` bytes, at least one, or fewer where the object ends first. Null if there is no
   * such object. The caller begins to iterate at once, and may stop early. A range has no checksum,
   * so the caller verifies what it reads.
   */
  read(
    key: string,
    offset: number,
    length: number,
    signal?: AbortSignal,
  ): Promise<AsyncIterable<Uint8Array> | null>;
  /** In bytes, or null if there is no such object. An object that has a size is durable. */
  size(key: string): Promise<number | null>;
  /** A missing object is no error. Once `signal` has aborted, no request is sent. */
  delete(key: string, signal?: AbortSignal): Promise<void>;
  /** The keys directly under `folder`, sorted. */
  list(folder: string): Promise<string[]>;
  /** The objects of `list`, a page at a time. Those that come or go meanwhile may be left out. */
  scan(folder: string): AsyncIterable<ObjectInfo>;
  /** Deletes what unfinished writes left, if nothing was added for that long. Says how many. */
  abortStaleUploads(olderThanMs: number): Promise<number>;
}
