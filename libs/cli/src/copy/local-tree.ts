import { randomBytes } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import * as fs from 'node:fs/promises';
import { dirname } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import type { Entry, Tree } from './tree';

const READ_BYTES = 512 * 1024;
/** A guest must not be able to leave a setuid program on this machine. */
const FILE_BITS = 0o777;
const FOLDER_BITS = 0o1777;

const codeOf = (error: unknown) => (error as NodeJS.ErrnoException).code;

/**
 * This machine's files. No write follows a link: files and links are renamed into place, which
 * cannot replace a folder, and a folder is entered only once it is known to be a real one.
 */
export class LocalTree implements Tree {
  readonly guardsLinks = true;

  constructor(private readonly signal?: AbortSignal) {}

  async stat(path: string, follow: boolean): Promise<Entry | null> {
    let stats;
    try {
      stats = await (follow ? fs.stat(path) : fs.lstat(path));
    } catch (error) {
      if (codeOf(error) === 'ENOENT') return null;
      throw error;
    }
    const isLink = stats.isSymbolicLink();
    const plain = stats.isFile() ? 'file' : stats.isDirectory() ? 'directory' : 'other';
    return {
      name: path.slice(path.lastIndexOf('/') + 1),
      type: isLink ? 'symlink' : plain,
      mode: stats.mode & 0o7777,
      sizeBytes: stats.size,
      symlinkTarget: isLink ? await fs.readlink(path) : null,
    };
  }

  async *list(folder: string): AsyncIterable<Entry> {
    for (const name of await fs.readdir(folder)) {
      const entry = await this.stat(`${folder}/${name}`, false);
      if (!entry) throw new Error(`${folder}/${name} has vanished, or its name is not UTF-8`);
      yield entry;
    }
  }

  async read(path: string): Promise<Readable> {
    return (await fs.open(path)).createReadStream({ highWaterMark: READ_BYTES });
  }

  write(path: string, { mode }: Entry, content: Readable): Promise<void> {
    return this.replace(path, async (partial) => {
      const file = createWriteStream(partial, { flags: 'wx', mode: 0o600 });
      const closed = new Promise<void>((resolve) => file.on('close', resolve));
      // Until it has closed, a stream that failed early may yet create its file.
      await pipeline(content, file, { signal: this.signal }).finally(() => closed);
      await fs.chmod(partial, mode & FILE_BITS);
    });
  }

  link(path: string, target: string): Promise<void> {
    return this.replace(path, (partial) => fs.symlink(target, partial));
  }

  async makeFolder(path: string, mode: number): Promise<() => Promise<void>> {
    try {
      await fs.mkdir(path, 0o700);
      return () => fs.chmod(path, mode & FOLDER_BITS);
    } catch (cause) {
      if (codeOf(cause) !== 'EEXIST') throw cause;
      if ((await fs.lstat(path)).isDirectory()) return () => Promise.resolve();
      throw new Error(`${path} is in the way: it is not a folder`, { cause });
    }
  }

  private async replace(path: string, make: (partial: string) => Promise<void>): Promise<void> {
    const partial = `${dirname(path)}/.offshoot-${randomBytes(8).toString('hex')}`;
    try {
      await make(partial);
      await fs.rename(partial, path);
    } catch (cause) {
      // If this fails too, the first failure is the one to report.
      await fs.unlink(partial).catch(() => undefined);
      if (!(cause as NodeJS.ErrnoException).syscall) throw cause;
      const reason = (cause as Error).message.split(',')[0];
      throw new Error(`cannot write ${path}: ${reason}`, { cause });
    }
  }
}
