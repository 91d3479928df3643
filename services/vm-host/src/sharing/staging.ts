import { createReadStream } from 'node:fs';
import { open, readdir, rename, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { checkRange, describeFile } from '@offshoot/blob-cache';
import { OffshootError, randomId, type BlobRef } from '@offshoot/contracts';
import { makeDirDurably, syncPath } from '@offshoot/durable-fs';

const NAME = /^[0-9a-f]{64}$/;
const PIECE_BYTES = 512 * 1024;

/**
 * Blobs that the object store may not have yet, each in a file named by its digest. Other nodes may
 * depend on one, so it stays until it is uploaded, whatever becomes of its snapshot.
 */
export class Staging {
  private readonly sizes = new Map<string, number>();
  private onAdded: (blob: BlobRef) => void = () => undefined;

  private constructor(private readonly dir: string) {}

  static async open(dir: string): Promise<Staging> {
    const staging = new Staging(dir);
    await makeDirDurably(dir);
    for (const name of await readdir(dir)) {
      const path = join(dir, name);
      if (NAME.test(name)) staging.sizes.set(`sha256:${name}`, (await stat(path)).size);
      else await rm(path, { force: true, recursive: true });
    }
    return staging;
  }

  get count(): number {
    return this.sizes.size;
  }

  has(digest: string): boolean {
    return this.sizes.has(digest);
  }

  digests(): string[] {
    return [...this.sizes.keys()];
  }

  /** Tells `listener` of each blob that is here, now or later. */
  follow(listener: (blob: BlobRef) => void): void {
    this.onAdded = listener;
    for (const [digest, sizeBytes] of this.sizes) listener({ digest, sizeBytes });
  }

  /** `write` makes a new file. Once this returns, the blob survives a power cut. */
  async add(write: (path: string) => Promise<unknown>, expected?: BlobRef): Promise<BlobRef> {
    const scratch = join(this.dir, `${randomId()}.new`);
    try {
      await write(scratch);
      const [blob] = await Promise.all([describeFile(scratch), syncPath(scratch)]);
      if (expected && blob.digest !== expected.digest) {
        throw new OffshootError('corrupt', `the copy of ${expected.digest} is damaged`);
      }
      await rename(scratch, this.pathOf(blob.digest));
      await syncPath(this.dir);
      this.sizes.set(blob.digest, blob.sizeBytes);
      this.onAdded(blob);
      return blob;
    } finally {
      await rm(scratch, { force: true });
    }
  }

  /** A range of at least one byte, or null if the blob is not here. A removal does not cut it short. */
  async read(blob: BlobRef, offset: number, length: number): Promise<AsyncIterable<Buffer> | null> {
    checkRange(blob, offset, length);
    if (!this.sizes.has(blob.digest) || length === 0) return null;
    const file = await open(this.pathOf(blob.digest), 'r').catch((error: NodeJS.ErrnoException) => {
      if (error.code === 'ENOENT') return null;
      throw error;
    });
    if (!file) return null;
    if ((await file.stat()).size !== blob.sizeBytes) {
      await file.close();
      throw new OffshootError('corrupt', `the staged ${blob.digest} has the wrong size`);
    }
    const range = { start: offset, end: offset + length - 1, highWaterMark: PIECE_BYTES };
    return createReadStream('', { fd: file, ...range });
  }

  async isIntact({ digest }: BlobRef): Promise<boolean> {
    // One that cannot be read is of no use either.
    const found = await describeFile(this.pathOf(digest)).catch(() => undefined);
    return found?.digest === digest;
  }

  async remove(digest: string): Promise<void> {
    this.sizes.delete(digest);
    await rm(this.pathOf(digest), { force: true });
  }

  private pathOf(digest: string): string {
    return join(this.dir, digest.slice('sha256:'.length));
  }
}
