import { StringDecoder } from 'node:string_decoder';
import { MAX_OUTPUT_BYTES, type ExecResult } from '@offshoot/contracts';

type StreamName = 'stdout' | 'stderr';

/** Keeps the start of each stream, as `sandbox.exec` does. */
export class OutputHead {
  private readonly heads = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
  private readonly totals = { stdout: 0, stderr: 0 };

  readonly sink = (stream: StreamName, data: Buffer): void => {
    const head = this.heads[stream];
    if (head.length === this.totals[stream] && head.length < MAX_OUTPUT_BYTES) {
      this.heads[stream] = Buffer.concat([head, data.subarray(0, MAX_OUTPUT_BYTES - head.length)]);
    }
    this.totals[stream] += data.length;
  };

  /** Counts bytes that were lost. The start ends there. */
  skip(stream: StreamName, bytes: number): void {
    this.totals[stream] += bytes;
  }

  get fields(): Pick<ExecResult, StreamName | 'truncated' | `${StreamName}Bytes`> {
    const isCut = (stream: StreamName) => this.heads[stream].length < this.totals[stream];
    const text = (stream: StreamName) =>
      isCut(stream) ? new StringDecoder().write(this.heads[stream]) : this.heads[stream].toString();
    return {
      stdout: text('stdout'),
      stderr: text('stderr'),
      truncated: isCut('stdout') || isCut('stderr'),
      stdoutBytes: this.totals.stdout,
      stderrBytes: this.totals.stderr,
    };
  }
}
