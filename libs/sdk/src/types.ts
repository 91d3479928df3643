import type { Duplex, Readable } from 'node:stream';
import type {
  CommandExit,
  FileEntry,
  ImageReport,
  Job,
  JobTask,
  LifecycleEvent,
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
  /** PEM certificates that both doors' own must come from. By default Node's, with `NODE_EXTRA_CA_CERTS`. */
  ca?: string;
  /** The door for calls. It is NATS if `natsUrl` is given or no HTTP URL is known. */
  transport?: 'http' | 'nats';
  /**
   * How long retryable errors are retried: 30 s by default, and 0 for never. A request that gives
   * `queueMs` is not retried after `no_capacity`.
   */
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

/** A file for a pull or a build. `uploadSourceOf` makes one from a path or from bytes. */
export interface UploadSource {
  /** `sha256:` and the hex digits of its content's SHA-256. */
  digest: string;
  sizeBytes: number;
  /** Called again for each retry. */
  open(): AsyncIterable<Uint8Array> | Iterable<Uint8Array>;
}

export interface UploadOptions extends StreamOptions {
  /** Called only for sources that are sent, and first with 0. A retry counts from the start. */
  onProgress?: (source: UploadSource, sentBytes: number) => void;
}

/** A job, and how much of it has been read. */
export interface JobPosition {
  id: string;
  offset?: number;
  reportOffset?: number;
}

/** More types may be added: pass over those that you do not know. */
export type JobEvent =
  | { type: 'log'; line: string }
  /** Any piece of what a command in a guest wrote. */
  | { type: 'output'; text: string }
  /** Some of the log is no longer kept. */
  | { type: 'dropped' }
  | { type: 'report'; report: ImageReport }
  /** Following from `position` gives the events after this one. */
  | { type: 'progress'; job: Job; tasks: JobTask[]; position: JobPosition }
  /** The last event of a job that has ended. A job that has failed says why in `job.error`. */
  | { type: 'end'; job: Job };

/** Items as they happen. Leaving the loop ends it, and so does disposal. */
export interface Feed<Item> extends AsyncIterable<Item>, AsyncDisposable {}

/** Every failure is an `OffshootError`, apart from an abort and an error of the caller's source. */
export interface Client extends AsyncDisposable {
  /** Calls any operation. An exec or a grade has no time limit; the rest have 30 min and their `waitMs`. */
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

  /** Sends those of `sources` that the project has not uploaded, through the door for calls. */
  uploadMissing(sources: UploadSource[], options?: UploadOptions): Promise<void>;

  /**
   * A job's log, progress and reports until it ends, or with `wait: false` those so far. To stop
   * following does not cancel it.
   */
  followJob(
    job: JobPosition & { wait?: boolean },
    options?: StreamOptions,
  ): AsyncGenerator<JobEvent, void>;

  /**
   * A connection to a TCP port in the guest. Each direction closes by itself. A port on which
   * nothing listens is retried, unless `wait` is false.
   */
  tunnel(
    target: { id: string; port: number; wait?: boolean },
    options?: StreamOptions,
  ): Promise<Duplex>;

  /**
   * The lifecycle events of a project, or of one sandbox, from when the promise settles. It needs
   * the NATS door, and fails as soon as an event may have been missed.
   */
  events(
    of: { project: string; id?: string },
    options?: Pick<StreamOptions, 'signal'>,
  ): Promise<Feed<LifecycleEvent>>;

  /** Drops the connections. Calls in flight fail, and so do later ones. Tunnels stay open. */
  close(): Promise<void>;
}
