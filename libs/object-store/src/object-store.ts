/** Keys are names of letters, digits, `.`, `_` and `-`, joined by `/`. Every call may be repeated. */
export interface ObjectStore {
  /** Stores the whole object durably, or nothing. */
  put(key: string, body: Uint8Array): Promise<void>;
  /** Null if there is no such object. */
  get(key: string): Promise<Buffer | null>;
  /** A missing object is no error. */
  delete(key: string): Promise<void>;
  /** The keys directly under `folder`, sorted. */
  list(folder: string): Promise<string[]>;
}
