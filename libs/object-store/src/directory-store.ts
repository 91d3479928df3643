import { readdir, readFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { isTemporary, makeDirDurably, removeDurably, writeDurably } from '@offshoot/durable-fs';
import type { ObjectStore } from './object-store';

const KEY = /^\w[\w.-]*(\/\w[\w.-]*)*$/;

const ifMissing =
  <T>(fallback: T) =>
  (error: NodeJS.ErrnoException): T => {
    if (error.code === 'ENOENT') return fallback;
    throw error;
  };

/** An object store in a local folder, with one file for each object. */
export class DirectoryStore implements ObjectStore {
  constructor(private readonly root: string) {}

  async put(key: string, body: Uint8Array): Promise<void> {
    const path = this.pathOf(key);
    await makeDirDurably(dirname(path));
    await writeDurably(path, body);
  }

  async get(key: string): Promise<Buffer | null> {
    return readFile(this.pathOf(key)).catch(ifMissing(null));
  }

  async delete(key: string): Promise<void> {
    await removeDurably(this.pathOf(key)).catch(ifMissing(undefined));
  }

  async list(folder: string): Promise<string[]> {
    const entries = await readdir(this.pathOf(folder), { withFileTypes: true }).catch(
      ifMissing([]),
    );
    return entries
      .filter((entry) => entry.isFile() && !isTemporary(entry.name))
      .map((entry) => `${folder}/${entry.name}`)
      .sort();
  }

  private pathOf(key: string): string {
    if (!KEY.test(key) || isTemporary(key)) throw new Error(`${JSON.stringify(key)} is not a key`);
    return join(this.root, key);
  }
}
