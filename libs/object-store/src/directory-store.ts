import { randomUUID } from 'node:crypto';
import { constants } from 'node:fs';
import { chmod, copyFile, open, readdir, readFile, rename, rm, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import {
  isTemporary,
  makeDirDurably,
  removeDurably,
  syncPath,
  writeDurably,
} from '@offshoot/durable-fs';
import type { ObjectStore } from './object-store';

const KEY = /^\w[\w.-]*(\/\w[\w.-]*)*$/;
/** Holds copies in progress. No key starts with a dot. */
const STAGING = '.staging';
const ABANDONED_AFTER_MS = 3600_000;
const READ_BYTES = 512 * 1024;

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

  async putFile(key: string, path: string): Promise<void> {
    const target = this.pathOf(key);
    await makeDirDurably(dirname(target));
    const copy = join(await this.staging(), randomUUID());
    try {
      await copyFile(path, copy, constants.COPYFILE_FICLONE);
      await chmod(copy, 0o600);
      await syncPath(copy);
      await rename(copy, target);
    } finally {
      await rm(copy, { force: true });
    }
    await syncPath(dirname(target));
  }

  async read(
    key: string,
    offset: number,
    length: number,
    signal?: AbortSignal,
  ): Promise<AsyncIterable<Uint8Array> | null> {
    const end = offset + length - 1;
    if (!Number.isSafeInteger(end) || offset < 0 || length < 1) {
      throw new RangeError(`${length} bytes at ${offset} are not a range`);
    }
    const file = await open(this.pathOf(key), 'r').catch(ifMissing(null));
    return (
      file?.createReadStream({ start: offset, end, highWaterMark: READ_BYTES, signal }) ?? null
    );
  }

  async size(key: string): Promise<number | null> {
    const path = this.pathOf(key);
    const found = await stat(path).catch(ifMissing(null));
    if (!found?.isFile()) return null;
    // Its writer may not have synced the name yet, or may have died first.
    await syncPath(dirname(path));
    return found.size;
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

  /** Other processes share the folder, so only its age tells that a crash left a copy. */
  private async staging(): Promise<string> {
    const dir = join(this.root, STAGING);
    await makeDirDurably(dir);
    for (const name of await readdir(dir)) {
      const found = await stat(join(dir, name)).catch(ifMissing(null));
      if (found && Date.now() - found.mtimeMs > ABANDONED_AFTER_MS) {
        await rm(join(dir, name), { force: true });
      }
    }
    return dir;
  }

  private pathOf(key: string): string {
    if (!KEY.test(key) || isTemporary(key)) throw new Error(`${JSON.stringify(key)} is not a key`);
    return join(this.root, key);
  }
}
