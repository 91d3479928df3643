import { StringDecoder } from 'node:string_decoder';
import { MAX_OUTPUT_BYTES } from '@offshoot/contracts';
import type { ExecResult } from '@offshoot/sdk';

export type StreamName = 'stdout' | 'stderr';

/** Takes a command's output. The next bytes are fetched only when the promise has settled. */
export type Sink = (stream: StreamName, data: Buffer) => Promise<void> | void;

export const ownStreams: Sink = (stream, data) =>
  new Promise((resolve, reject) => {
    process[stream].write(data, (error) => (error ? reject(error) : resolve()));
  });

/** Keeps the start of each stream, as `sandbox.exec` does. */
export class OutputHead {
  private readonly heads = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
  private readonly totals = { stdout: 0, stderr: 0 };

  readonly sink: Sink = (stream, data) => {
    const room = MAX_OUTPUT_BYTES - this.heads[stream].length;
    if (room > 0) this.heads[stream] = Buffer.concat([this.heads[stream], data.subarray(0, room)]);
    this.totals[stream] += data.length;
  };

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
