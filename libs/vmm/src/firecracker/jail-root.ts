import { constants } from 'node:fs';
import { open, rm, writeFile, type FileHandle } from 'node:fs/promises';
import { connect, type Socket } from 'node:net';
import { once } from 'node:events';
import { readJailFile } from '../jail';

/** Names a file without opening it, which is the only way to hold a socket's. */
const O_PATH = 0o10000000;

/** A path to an open file that any process of ours can use, and that no rename can redirect. */
export const pinnedPath = (file: FileHandle) => `/proc/${process.pid}/fd/${file.fd}`;

/**
 * The root folder of a jailed Firecracker, which exists only in that process's mount namespace.
 * Its owner may be hostile, so a link in it is never followed. Names have no slash.
 */
export class JailRoot {
  private constructor(
    private readonly dir: FileHandle,
    private readonly uid: number,
  ) {}

  /** The files stay readable until `close`, even if the process ends first. */
  static async open(path: string, uid: number): Promise<JailRoot> {
    return new JailRoot(await open(path, constants.O_RDONLY | constants.O_DIRECTORY), uid);
  }

  /** Makes a new file that belongs to the VMM. */
  async create(name: string, content: Parameters<typeof writeFile>[1]): Promise<void> {
    const file = await open(this.path(name), 'wx', 0o600);
    try {
      await writeFile(file, content);
      await file.chown(this.uid, this.uid);
    } finally {
      await file.close();
    }
  }

  async read(name: string, maxBytes: number): Promise<Buffer> {
    return readJailFile(this.path(name), maxBytes);
  }

  async remove(name: string): Promise<void> {
    await rm(this.path(name), { force: true });
  }

  /** Lends out a path to a regular file of exactly `sizeBytes`. */
  async withFile<T>(name: string, sizeBytes: number, use: (path: string) => Promise<T>) {
    const file = await this.pin(name);
    try {
      const stats = await file.stat();
      if (!stats.isFile() || stats.size !== sizeBytes) {
        throw new Error(`the VMM's ${name} is not a regular file of ${sizeBytes} bytes`);
      }
      return await use(pinnedPath(file));
    } finally {
      await file.close();
    }
  }

  /** The pinned path is also short, so a deep run folder cannot exceed a socket's 108 bytes. */
  async connect(name: string): Promise<Socket> {
    const file = await this.pin(name);
    try {
      if (!(await file.stat()).isSocket()) throw new Error(`the VMM's ${name} is not a socket`);
      const socket = connect(pinnedPath(file));
      await once(socket, 'connect');
      return socket;
    } finally {
      await file.close();
    }
  }

  close(): Promise<void> {
    return this.dir.close();
  }

  private pin(name: string): Promise<FileHandle> {
    return open(this.path(name), O_PATH | constants.O_NOFOLLOW);
  }

  private path(name: string): string {
    if (this.dir.fd < 0) throw new Error('the VMM has been destroyed');
    return `${pinnedPath(this.dir)}/${name}`;
  }
}
