import { fileURLToPath } from 'node:url';
import { DirectoryStore } from './directory-store';
import type { ObjectStore } from './object-store';

/** Opens the store that a URL names. `file:` is a folder. */
export function openObjectStore(url: string): ObjectStore {
  const { protocol } = new URL(url);
  if (protocol !== 'file:')
    throw new Error(`an object store's URL starts with file:, not ${protocol}`);
  return new DirectoryStore(fileURLToPath(url));
}
