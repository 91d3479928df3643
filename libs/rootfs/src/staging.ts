import { closeSync, ftruncateSync, openSync, unlinkSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import type { Piece } from '@offshoot/tar-reader';
import type { Debugfs } from './debugfs';
import { writeAll } from './ext4/scratch-disk';

/** How far the tar may run ahead of debugfs. One file may be larger. */
const AHEAD_BYTES = 64 * 1024 * 1024;
const AHEAD_FILES = 1024;
const AHEAD_COMMANDS = 16_384;
/** debugfs is given its commands at least once in so many bytes. */
const FLUSH_BYTES = 2 * 1024 * 1024;
/** From this size, a file is checked against the host's free space, and its zeros are skipped. */
const LARGE_BYTES = 1024 * 1024;
const ZEROS = Buffer.alloc(LARGE_BYTES);

/**
 * Numbered files in the scratch folder, which carry content to debugfs. The command that reads one
 * must be the next that debugfs is given. Writes only reach the page cache, and are synchronous
 * because a trip through the thread pool costs more than they do.
 */
export class Staging {
  private readonly waiting: { name: string; bytes: number; command: number }[] = [];
  private waitingBytes = 0;
  private unflushedBytes = 0;
  private count = 0;

  constructor(
    private readonly dir: string,
    private readonly debugfs: Debugfs,
  ) {}

  /** Returns the file's name. It may end early, where only a hole would follow. */
  async stage(pieces: AsyncIterable<Piece> | Piece[], bytes: number): Promise<string> {
    if (bytes >= LARGE_BYTES) await this.requireRoom(bytes);
    const name = `${this.count++}`;
    const fd = openSync(join(this.dir, name), 'wx', 0o600);
    try {
      let skippedTo = 0;
      for await (const { offset, data } of pieces) {
        const skip = bytes >= LARGE_BYTES && data.equals(ZEROS.subarray(0, data.length));
        skippedTo = skip ? offset + data.length : 0;
        if (!skip) writeAll(fd, data, offset);
      }
      if (skippedTo > 0) ftruncateSync(fd, skippedTo);
    } finally {
      closeSync(fd);
    }
    this.waiting.push({ name, bytes, command: this.debugfs.sent + 1 });
    this.waitingBytes += bytes;
    this.unflushedBytes += bytes;
    return name;
  }

  /** Deletes what debugfs has read, and waits for it if it is far behind. */
  async keepPace(): Promise<void> {
    const { debugfs, waiting } = this;
    debugfs.check();
    if (this.unflushedBytes >= FLUSH_BYTES) {
      debugfs.flush();
      this.unflushedBytes = 0;
    }
    if (debugfs.sent - debugfs.done > AHEAD_COMMANDS) {
      await debugfs.reach(debugfs.sent - AHEAD_COMMANDS / 2);
    }
    for (let oldest = waiting[0]; oldest; oldest = waiting[0]) {
      if (oldest.command > debugfs.done) {
        // The newest file is left to debugfs while the next is staged, however large it is.
        const ahead = this.waitingBytes > AHEAD_BYTES && waiting.length > 1;
        if (!ahead && waiting.length <= AHEAD_FILES) return;
        await debugfs.reach(oldest.command);
      }
      unlinkSync(join(this.dir, oldest.name));
      this.waitingBytes -= oldest.bytes;
      waiting.shift();
    }
  }

  /** A file is on the host twice for a while: here, and in the image. */
  private async requireRoom(bytes: number): Promise<void> {
    this.debugfs.flush();
    const { bavail, bsize } = await statfs(this.dir);
    if (bavail * bsize < 2 * bytes) {
      throw new OffshootError(
        'no_space',
        `the image cache has no room for a file of ${bytes} bytes`,
      );
    }
  }
}
