import {
  appendFileSync,
  closeSync,
  openSync,
  readSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';

export const MAX_LOG_BYTES = 8 * 1024 * 1024;
const TAIL_BYTES = 64 * 1024;
const MAX_SUMMARY_LENGTH = 2000;

/**
 * A process's log. The process appends to the file itself, with no pipe between, so it neither
 * blocks nor dies when the supervisor is gone.
 */
export class LogFile {
  private markOffset = 0;

  constructor(readonly path: string) {}

  openForAppend(): number {
    return openSync(this.path, 'a', 0o600);
  }

  append(line: string): void {
    appendFileSync(this.path, `${line}\n`, { mode: 0o600 });
  }

  /** From here on, `recent` and the methods built on it see only what is written later. */
  mark(): void {
    this.markOffset = this.size();
  }

  recent(): string {
    return this.read(this.markOffset, TAIL_BYTES).toString();
  }

  /** The messages of a service's recent fatal lines. */
  fatalMessages(): string[] {
    return this.recent()
      .split('\n')
      .flatMap((line) => {
        try {
          const { level, msg, message } = JSON.parse(line) as Record<string, unknown>;
          return level === 'fatal' ? [String(msg ?? message).slice(0, MAX_SUMMARY_LENGTH)] : [];
        } catch {
          // Not every line is JSON: Node itself writes here too.
          return [];
        }
      });
  }

  /** The best account of why the process ended. */
  lastWords(): string {
    const lastLines = this.recent().trim().split('\n').slice(-3).join(' ');
    return this.fatalMessages().at(-1) ?? lastLines.slice(-MAX_SUMMARY_LENGTH);
  }

  /** Moves the newest part of a full log to NAME.log.1. A line written meanwhile may be lost. */
  trim(): void {
    if (this.size() <= MAX_LOG_BYTES) return;
    const newest = this.read(0, MAX_LOG_BYTES);
    truncateSync(this.path);
    this.markOffset = 0;
    const wholeLines = newest.subarray(newest.indexOf('\n') + 1);
    writeFileSync(`${this.path}.1`, wholeLines, { mode: 0o600 });
  }

  private size(): number {
    return statSync(this.path, { throwIfNoEntry: false })?.size ?? 0;
  }

  /** The last `maxBytes` of what follows `offset`. */
  private read(offset: number, maxBytes: number): Buffer {
    const size = this.size();
    const start = Math.max(offset, size - maxBytes);
    if (start >= size) return Buffer.alloc(0);
    const bytes = Buffer.alloc(size - start);
    const fd = openSync(this.path, 'r');
    try {
      return bytes.subarray(0, readSync(fd, bytes, 0, bytes.length, start));
    } finally {
      closeSync(fd);
    }
  }
}
