/** Keys are names of letters, digits, `.`, `_` and `-`, joined by `/`. Every call may be repeated. */
export interface ObjectStore {
  /** Stores the whole object durably, or nothing. */
  put(key: string, body: Uint8Array): Promise<void>;
  /** As `put`, for a file of any size. The file is copied, and must not change meanwhile. */
  putFile(key: string, path: string): Promise<void>;
  /** Null if there is no such object. */
  get(key: string): Promise<Buffer | null>;
  /**
   * Streams `length` bytes, at least one, or fewer where the object ends first. Null if there is no
   * such object. The caller begins to iterate at once, and may stop early.
   */
  read(
    key: string,
    offset: number,
    length: number,
    signal?: AbortSignal,
  ): Promise<AsyncIterable<Uint8Array> | null>;
  /** In bytes, or null if there is no such object. An object that has a size is durable. */
  size(key: string): Promise<number | null>;
  /** A missing object is no error. */
  delete(key: string): Promise<void>;
  /** The keys directly under `folder`, sorted. */
  list(folder: string): Promise<string[]>;
}
