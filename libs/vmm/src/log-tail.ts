import type { Readable } from 'node:stream';

const KEPT_BYTES = 8192;
const SHOWN_LENGTH = 2048;
/** A guest can print for ever. Past this rate we stop reading, and only that guest waits. */
const BYTES_PER_SECOND = 256 * 1024;

/** Keeps the end of what a VMM and its guest's console print, to explain an exit. */
export class LogTail {
  private kept = Buffer.alloc(0);

  follow(stream: Readable): void {
    let budget = BYTES_PER_SECOND;
    stream.on('data', (chunk: Buffer) => {
      this.kept = Buffer.concat([this.kept, chunk.subarray(-KEPT_BYTES)]).subarray(-KEPT_BYTES);
      budget -= chunk.length;
      if (budget > 0) return;
      budget = BYTES_PER_SECOND;
      stream.pause();
      setTimeout(() => stream.resume(), 1000).unref();
    });
    // The stream breaks only when its process ends, and that end is reported on its own.
    stream.on('error', () => undefined);
  }

  /** Printable text only, since the guest chose it. A panic's reason outranks its stack trace. */
  toString(): string {
    const text = this.kept
      .toString('latin1')
      .replace(/[^\n -~]/g, '')
      .trim();
    return /Kernel panic - .*/.exec(text)?.[0] ?? text.slice(-SHOWN_LENGTH);
  }
}
