import { once } from 'node:events';
import { constants, lstatSync } from 'node:fs';
import { open, rm, writeFile, type FileHandle } from 'node:fs/promises';
import { connect, Socket } from 'node:net';

/** Names a file without opening it, which is the only way to hold a socket's. */
const O_PATH = 0o10000000;

/** A path to an open file that any process of ours can use, and that no rename can redirect. */
const pinnedPath = (file: FileHandle) => `/proc/${process.pid}/fd/${file.fd}`;

/**
 * The folder that a jailed VMM writes to. Firecracker's exists only in its own mount namespace.
 * Its owner may be hostile, so a link in it is never followed. Names have no slash.
 */
export class JailRoot {
  private readonly users = new Set<Promise<unknown>>();
  private closed = false;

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
    const file = await this.withPath(name, (path) => open(path, 'wx', 0o600));
    try {
      await writeFile(file, content);
      await file.chown(this.uid, this.uid);
    } finally {
      await file.close();
    }
  }

  read(name: string, maxBytes: number): Promise<Buffer> {
    return this.withPath(name, (path) => readJailFile(path, maxBytes));
  }

  has(name: string): Promise<boolean> {
    return this.withPath(name, (path) =>
      Promise.resolve(!!lstatSync(path, { throwIfNoEntry: false })),
    );
  }

  remove(name: string): Promise<void> {
    return this.withPath(name, (path) => rm(path, { force: true }));
  }

  /** The pinned path is also short, so a deep run folder cannot exceed a socket's 108 bytes. */
  async connect(name: string): Promise<Socket> {
    const file = await this.withPath(name, (path) => open(path, O_PATH | constants.O_NOFOLLOW));
    let socket: Socket;
    try {
      if (!(await file.stat()).isSocket()) throw new Error(`the VMM's ${name} is not a socket`);
      // Every error is followed by 'close', which is what the socket's users watch.
      socket = connect(pinnedPath(file)).on('error', () => undefined);
      await once(socket, 'connect');
    } finally {
      await file.close();
    }
    return socket;
  }

  /** Lends out a path that holds until `use` settles. `use` must not follow a link at its end. */
  async withPath<T>(name: string, use: (path: string) => Promise<T>): Promise<T> {
    if (this.closed) throw new Error('the VMM has been destroyed');
    const user = use(`${pinnedPath(this.dir)}/${name}`);
    this.users.add(user);
    try {
      return await user;
    } finally {
      this.users.delete(user);
    }
  }

  /** Waits for lent paths first: the descriptor's number could next name another VM's jail. */
  async close(): Promise<void> {
    this.closed = true;
    await Promise.allSettled(this.users);
    await this.dir.close();
  }
}

/** Reads a file that a VMM wrote. The VMM may be hostile, so links and huge files are refused. */
async function readJailFile(path: string, maxBytes: number): Promise<Buffer> {
  const file = await open(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    const stats = await file.stat();
    if (!stats.isFile() || stats.size > maxBytes) {
      throw new Error(`the VMM's output is not a regular file of at most ${maxBytes} bytes`);
    }
    const { buffer, bytesRead } = await file.read(Buffer.alloc(stats.size), 0, stats.size, 0);
    return buffer.subarray(0, bytesRead);
  } finally {
    await file.close();
  }
}
