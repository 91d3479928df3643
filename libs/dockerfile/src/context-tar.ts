import { constants, type Stats } from 'node:fs';
import { lstat, open, readdir, readlink } from 'node:fs/promises';
import { OffshootError } from '@offshoot/contracts';
import type { IgnoreRules } from './ignore';
import { quoted, refusal } from './refusal';
import { nameBytes, nameText, TAR_END, tarHeader, tarPadding, type TarHeader } from './tar-writer';

/** Of a context's files, and of anything else that a build downloads or decompresses. */
export const MAX_CONTEXT_BYTES = 8 * 2 ** 30;
export const MAX_CONTEXT_ENTRIES = 500_000;

const READ_BYTES = 2 ** 20;

function typeOf(stats: Stats): TarHeader['type'] | null {
  if (stats.isFile()) return 'file';
  if (stats.isDirectory()) return 'directory';
  if (stats.isSymbolicLink()) return 'symlink';
  return stats.isFIFO() ? 'fifo' : null;
}

/** A folder as a tar. Links are stored as links, and everything belongs to root. */
export class ContextTar {
  /** Entries other than folders. */
  files = 0;
  private entries = 0;
  private contentBytes = 0;
  /** Ignored folders above the current entry. They are written only if something in them is. */
  private readonly withheld: Buffer[] = [];

  /** `output` is the archive's own file, in case it lies in the folder. */
  constructor(
    private readonly dir: string,
    private readonly rules: IgnoreRules,
    private readonly output: Stats,
  ) {}

  async *bytes(): AsyncGenerator<Buffer> {
    yield* this.folder('');
    yield TAR_END;
  }

  private pathOf(name: string): Buffer {
    return Buffer.from(`${nameBytes(this.dir)}/${name}`, 'latin1');
  }

  private async *folder(prefix: string): AsyncGenerator<Buffer> {
    const names = await readdir(this.pathOf(prefix), 'latin1');
    for (const name of names.sort()) yield* this.entry(prefix + name);
  }

  private async *entry(name: string): AsyncGenerator<Buffer> {
    const ignored = this.rules.ignores(nameText(name));
    if (ignored && !this.rules.mayKeepBelow(nameText(name))) return;
    const stats = await lstat(this.pathOf(name));
    const type = typeOf(stats);
    if (ignored && type !== 'directory') return;
    // A socket is nothing without its server.
    if (stats.isSocket()) return;
    if (stats.dev === this.output.dev && stats.ino === this.output.ino) return;
    if (!type) throw refusal(`${quoted(nameText(name))} is a device; add it to .dockerignore`);

    const sizeBytes = type === 'file' ? stats.size : 0;
    const linkName = type === 'symlink' ? await readlink(this.pathOf(name), 'latin1') : '';
    const mtimeSeconds = Math.floor(stats.mtimeMs / 1000);
    this.withheld.push(
      tarHeader({ type, name, linkName, mode: stats.mode, mtimeSeconds, sizeBytes }),
    );
    if (!ignored) {
      this.count(this.withheld.length, sizeBytes);
      yield* this.withheld.splice(0);
    }
    if (type === 'directory') {
      yield* this.folder(`${name}/`);
      this.withheld.pop();
    } else this.files++;
    if (sizeBytes > 0) yield* this.content(name, sizeBytes);
  }

  private async *content(name: string, sizeBytes: number): AsyncGenerator<Buffer> {
    const file = await open(this.pathOf(name), constants.O_RDONLY | constants.O_NOFOLLOW);
    try {
      for (let left = sizeBytes; left > 0;) {
        const { buffer, bytesRead } = await file.read(
          Buffer.allocUnsafe(Math.min(left, READ_BYTES)),
        );
        if (bytesRead === 0) throw refusal(`${quoted(nameText(name))} shrank while it was read`);
        left -= bytesRead;
        yield buffer.subarray(0, bytesRead);
      }
      yield tarPadding(sizeBytes);
    } finally {
      await file.close();
    }
  }

  private count(entries: number, sizeBytes: number): void {
    this.entries += entries;
    this.contentBytes += sizeBytes;
    if (this.entries <= MAX_CONTEXT_ENTRIES && this.contentBytes <= MAX_CONTEXT_BYTES) return;
    const limits = `${MAX_CONTEXT_ENTRIES} entries and ${MAX_CONTEXT_BYTES / 2 ** 30} GiB`;
    const message = `a context holds at most ${limits}; list what the build does not need in .dockerignore`;
    throw new OffshootError('too_large', message);
  }
}
