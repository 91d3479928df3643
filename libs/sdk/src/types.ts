import type { Duplex, Readable } from 'node:stream';
import type {
  CommandExit,
  FileEntry,
  OperationName,
  RequestOf,
  ResultOf,
} from '@offshoot/contracts';

/** A setting that is left out comes from the variable that `offshoot env` prints for it. */
export interface ConnectOptions {
  /** The HTTP door (`OFFSHOOT_URL`). `download`, `upload` and `tunnel` always use it. */
  url?: string;
  /** `OFFSHOOT_API_KEY`. */
  apiKey?: string;
  /** The NATS door (`OFFSHOOT_NATS_URL`). */
  natsUrl?: string;
  /** `OFFSHOOT_NATS_USER`. */
  user?: string;
  /** `OFFSHOOT_NATS_PASSWORD`. */
  password?: string;
  /** The prefix under which that user may receive replies (`OFFSHOOT_NATS_INBOX`). */
  inbox?: string;
  /** The door for calls. It is NATS if `natsUrl` is given or no HTTP URL is known. */
  transport?: 'http' | 'nats';
  /** How long retryable errors are retried: 30 s by default, and 0 for never. */
  retryForMs?: number;
}

export interface StreamOptions {
  /** A W3C trace context, which the platform's spans continue. */
  traceparent?: string;
  /** Stops the waiting, with the signal's reason. Work that has begun may still finish. */
  signal?: AbortSignal;
}

export interface CallOptions extends StreamOptions {
  /**
   * A changing call runs once for each key. The default is a new key for each call. Null sends
   * none, for a call that is safe to repeat as it is, and spares the server storing one.
   */
  idempotencyKey?: string | null;
}

export interface CommandRef {
  id: string;
  commandId: string;
}

export interface FileRef {
  id: string;
  path: string;
  user?: string;
}

/** More types may be added: pass over those that you do not know. */
export type CommandEvent =
  | { type: 'output'; stream: 'stdout' | 'stderr'; data: Buffer; offset: number }
  /** The guest discarded these bytes before they were read. */
  | { type: 'dropped'; stream: 'stdout' | 'stderr'; bytes: number; offset: number }
  /** The sandbox is paused. The next event is `resumed`. */
  | { type: 'paused' }
  | { type: 'resumed' }
  /** Always the last event. */
  | { type: 'exit'; exit: CommandExit };

/** Every failure is an `OffshootError`, apart from an abort and an error of the caller's source. */
export interface Client {
  /** Calls any operation. `sandbox.exec` has no client-side time limit; the rest have 30 min. */
  call<Name extends OperationName>(
    name: Name,
    request: RequestOf<Name>,
    options?: CallOptions,
  ): Promise<ResultOf<Name>>;

  /** A command's output until it ends. It reads no further ahead than the page being consumed. */
  follow(
    command: CommandRef & { stdoutOffset?: number; stderrOffset?: number },
    options?: StreamOptions,
  ): AsyncGenerator<CommandEvent, void>;

  /**
   * Sends `source` as the input of a command that was started with `openStdin`, each byte once,
   * and then closes that input unless `close` is false. Waits through a pause. Returns early if
   * the command takes no more input.
   */
  feed(
    command: CommandRef & { offset?: number; close?: boolean },
    source: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
    options?: StreamOptions,
  ): Promise<void>;

  /** A file's bytes. The stream fails, and never just ends, if it is cut short. */
  download(file: FileRef & { offset?: number }, options?: StreamOptions): Promise<Readable>;

  /** Replaces a file once all of `content` has arrived. A stream is sent once, with no retry. */
  upload(
    file: FileRef & { mode?: number },
    content: Uint8Array | string | AsyncIterable<Uint8Array>,
    options?: StreamOptions,
  ): Promise<FileEntry>;

  /** A connection to a TCP port in the guest. Each direction closes by itself. */
  tunnel(target: { id: string; port: number }, options?: StreamOptions): Promise<Duplex>;

  /** Drops the connections. Calls in flight fail, and so do later ones. Tunnels stay open. */
  close(): Promise<void>;
}
