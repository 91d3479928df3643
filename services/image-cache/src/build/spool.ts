import { createWriteStream } from 'node:fs';
import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { mibOf, OffshootError, randomId } from '@offshoot/contracts';
import { whileRoom } from '@offshoot/oci';
import { isDiskFull } from '../disk-full';

/** Scratch files, within one bound. Their names are ours, never an archive's. */
export class Spool {
  private readonly dir: string;
  private bytes = 0;

  /** `what` starts the message of a refusal. */
  constructor(
    parent: string,
    private readonly what: string,
    private readonly maxBytes: number,
    private readonly signal: AbortSignal,
  ) {
    this.dir = join(parent, randomId());
  }

  /** Returns the path of a new file with these bytes. It leaves the disk's reserve free. */
  async keep(source: AsyncIterable<Uint8Array>): Promise<string> {
    const path = join(this.dir, randomId());
    try {
      await mkdir(this.dir, { recursive: true, mode: 0o700 });
      const bytes = whileRoom(this.dir, this.counted(source));
      await pipeline(bytes, createWriteStream(path), { signal: this.signal });
      return path;
    } catch (cause) {
      if (cause instanceof OffshootError || !isDiskFull(cause)) throw cause;
      throw new OffshootError('no_space', "image-cache's disk is full", { cause });
    }
  }

  /** Passes bytes on, as part of this spool's bound. */
  async *counted(source: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const piece of source) {
      this.expect(piece.length);
      this.bytes += piece.length;
      yield piece;
    }
  }

  /** Throws unless there is room for this many more bytes. */
  expect(bytes: number): void {
    if (this.bytes + bytes <= this.maxBytes) return;
    throw new OffshootError('too_large', `${this.what} holds over ${mibOf(this.maxBytes)} MiB`);
  }

  remove(): Promise<void> {
    return rm(this.dir, { recursive: true, force: true });
  }
}
