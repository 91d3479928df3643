import { EventEmitter, once } from 'node:events';
import type { FileHandle } from 'node:fs/promises';
import { openScratchFile, readSpan, whileRoom, type Bytes } from '@offshoot/oci';
import { gathered } from '../gathered';

const WRITE_BYTES = 512 * 1024;

/** A download into a file with no name, which can be read while it grows. */
export class Spool {
  writtenBytes = 0;
  /** Resolves when the download has ended, well or not. */
  readonly ended: Promise<void>;
  /** Emits `change` after each write, and at the end. */
  readonly events = new EventEmitter().setMaxListeners(0);
  private outcome: { error?: unknown } | undefined;
  private file: FileHandle | undefined;
  private readonly controller = new AbortController();

  constructor(dir: string, download: (signal: AbortSignal) => Bytes) {
    this.ended = this.fill(dir, download)
      .then(
        () => ({}),
        (error: unknown) => ({ error }),
      )
      .then((outcome) => {
        this.outcome = outcome;
        this.events.emit('change');
      });
  }

  /** From the start. A failure of the download is thrown after the bytes that it left. */
  async *read(signal: AbortSignal): AsyncGenerator<Buffer> {
    for (let position = 0; ;) {
      signal.throwIfAborted();
      const end = this.writtenBytes;
      if (this.file && position < end) {
        yield* readSpan(this.file, position, end);
        position = end;
      } else if (!this.outcome) {
        await once(this.events, 'change', { signal }).catch(() => signal.throwIfAborted());
      } else if ('error' in this.outcome) {
        throw this.outcome.error;
      } else {
        return;
      }
    }
  }

  async close(): Promise<void> {
    this.controller.abort();
    await this.ended;
    await this.file?.close();
  }

  private async fill(dir: string, download: (signal: AbortSignal) => Bytes): Promise<void> {
    const file = (this.file = await openScratchFile(dir));
    const body = whileRoom(dir, download(this.controller.signal));
    for await (const bytes of gathered(body, WRITE_BYTES)) {
      await file.writeFile(bytes);
      this.writtenBytes += bytes.length;
      this.events.emit('change');
    }
  }
}
