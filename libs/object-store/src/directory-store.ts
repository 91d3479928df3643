import { randomUUID } from 'node:crypto';
import { constants } from 'node:fs';
import {
  access,
  chmod,
  copyFile,
  open,
  readdir,
  readFile,
  rename,
  rm,
  stat,
} from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import { makeDirDurably, removeDurably, syncPath } from '@offshoot/durable-fs';
import { checkedKey, isKey, lastByteOf } from './arguments';
import type { ObjectInfo, ObjectStore, Source } from './object-store';
import { SourceReader } from './source';

/** Holds writes in progress. No key starts with a dot. */
const STAGING = '.staging';
const READ_BYTES = 512 * 1024;

const ifMissing =
  <T>(fallback: T) =>
  (error: NodeJS.ErrnoException): T => {
    if (['ENOENT', 'ENOTDIR', 'EISDIR'].includes(error.code ?? '')) return fallback;
    throw error;
  };

function failed(cause: NodeJS.ErrnoException): never {
  switch (cause.code) {
    case 'ENOSPC':
    case 'EDQUOT':
      throw new OffshootError('no_space', 'the object store is full', { cause });
    case 'EACCES':
    case 'EPERM':
    case 'EROFS':
      throw new OffshootError('permission_denied', "the object store's folder refused access", {
        cause,
      });
    default:
      throw new OffshootError('unavailable', `the object store's folder failed (${cause.code})`, {
        cause,
      });
  }
}

/** An object store in a local folder, with one file for each object. Processes may share it. */
export class DirectoryStore implements ObjectStore {
  constructor(private readonly root: string) {}

  async check(): Promise<void> {
    try {
      await makeDirDurably(this.root);
      await access(this.root, constants.R_OK | constants.W_OK);
    } catch (cause) {
      const { code } = cause as NodeJS.ErrnoException;
      throw new OffshootError('unavailable', `${this.root} cannot be an object store (${code})`, {
        cause,
        retryable: code === 'ENOSPC',
      });
    }
  }

  put(key: string, body: Uint8Array): Promise<void> {
    return this.publish(key, (staged) => writeNew(staged, [body]));
  }

  async putFile(key: string, path: string): Promise<void> {
    // A missing file is the caller's fault, not the store's.
    await access(path);
    await this.publish(key, async (staged) => {
      await copyFile(path, staged, constants.COPYFILE_FICLONE).catch(failed);
      await chmod(staged, 0o600).catch(failed);
      await syncPath(staged).catch(failed);
    });
  }

  putFrom(key: string, source: Source, signal?: AbortSignal): Promise<void> {
    return this.publish(key, async (staged) => {
      const reader = new SourceReader(key, source, signal);
      await writeNew(staged, reader.pieces(reader.leftBytes));
      reader.verify();
    });
  }

  async read(
    key: string,
    offset: number,
    length: number,
    signal?: AbortSignal,
  ): Promise<AsyncIterable<Uint8Array> | null> {
    const end = lastByteOf(offset, length);
    const file = await open(this.pathOf(key), 'r').catch(ifMissing(null)).catch(failed);
    return (
      file?.createReadStream({ start: offset, end, highWaterMark: READ_BYTES, signal }) ?? null
    );
  }

  async size(key: string): Promise<number | null> {
    const path = this.pathOf(key);
    const found = await statOf(path);
    if (!found?.isFile()) return null;
    // Its writer may not have synced the name yet, or may have died first.
    await syncPath(dirname(path)).catch(failed);
    return found.size;
  }

  async get(key: string): Promise<Buffer | null> {
    return readFile(this.pathOf(key)).catch(ifMissing(null)).catch(failed);
  }

  async delete(key: string, signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    await removeDurably(this.pathOf(key)).catch(ifMissing(undefined)).catch(failed);
  }

  async list(folder: string): Promise<string[]> {
    const entries = await readdir(this.pathOf(folder), { withFileTypes: true })
      .catch(ifMissing([]))
      .catch(failed);
    return entries
      .filter((entry) => entry.isFile() && isKey(entry.name))
      .map((entry) => `${folder}/${entry.name}`)
      .sort();
  }

  async *scan(folder: string): AsyncIterable<ObjectInfo> {
    for (const key of await this.list(folder)) {
      const found = await statOf(this.pathOf(key));
      if (found) yield { key, sizeBytes: found.size, modifiedAt: found.mtime };
    }
  }

  async abortStaleUploads(olderThanMs: number): Promise<number> {
    const dir = join(this.root, STAGING);
    let count = 0;
    for (const name of await readdir(dir).catch(ifMissing([])).catch(failed)) {
      const found = await statOf(join(dir, name));
      if (!found || Date.now() - Math.floor(found.mtimeMs) < olderThanMs) continue;
      await rm(join(dir, name), { force: true }).catch(failed);
      count++;
    }
    return count;
  }

  /** `write` makes a synced file, which then takes the key's place. */
  private async publish(key: string, write: (staged: string) => Promise<void>): Promise<void> {
    const target = this.pathOf(key);
    const staged = join(this.root, STAGING, randomUUID());
    await makeDirDurably(dirname(target)).catch(failed);
    await makeDirDurably(dirname(staged)).catch(failed);
    try {
      await write(staged);
      await rename(staged, target).catch(failed);
    } catch (error) {
      await rm(staged, { force: true }).catch(failed);
      throw error;
    }
    await syncPath(dirname(target)).catch(failed);
  }

  private pathOf(key: string): string {
    return join(this.root, checkedKey(key));
  }
}

const statOf = (path: string) => stat(path).catch(ifMissing(null)).catch(failed);

async function writeNew(path: string, pieces: Uint8Array[] | AsyncIterable<Uint8Array>) {
  const file = await open(path, 'wx', 0o600).catch(failed);
  try {
    for await (const piece of pieces) await file.writeFile(piece).catch(failed);
    await file.sync().catch(failed);
  } finally {
    await file.close();
  }
}
