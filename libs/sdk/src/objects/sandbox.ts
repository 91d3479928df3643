import type { Duplex, Readable } from 'node:stream';
import {
  api,
  ignoring,
  OffshootError,
  sandbox as record,
  type FileEntry,
  type Grade,
  type OperationName,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import { uploadFolder } from '../hidden-files';
import { Contexts, runCode, streamCode, type CodeOptions } from '../interpreter/interpreter';
import type { CodeEvent, Execution } from '../interpreter/protocol';
import { stepAfter } from '../step-after';
import type { Client, StreamOptions } from '../types';
import { CommandFailure, commandHandle, type CommandHandle, type CommandResult } from './command';
import { Desktop } from './desktop';
import {
  readFile,
  watchHandle,
  writeFile,
  type Content,
  type FileOptions,
  type ReadOptions,
  type WatchHandle,
  type WriteOptions,
} from './files';
import { historyHandle, type HistoryHandle } from './history';
import { extend, invoke, methodsOf, type Input, type Methods } from './methods';
import type { Orphans } from './orphans';

/** The guest runs a script with bash if it has one. */
const LOGIN_SHELL = 'exec "${BASH:-sh}" -l';

/** Shell text, or a program and its literal arguments. */
export type Program = string | readonly string[];

type CommandInput<Name extends OperationName> = Omit<
  Input<Name, 'id'>,
  'argv' | 'script' | 'stdin' | 'stdinEncoding'
> & { stdin?: string | Uint8Array };
export type SpawnOptions = CommandInput<'command.start'>;
export type GradeOptions = CommandInput<'sandbox.grade'> & {
  /** A local folder that appears at `/grader`. Its links are followed. */
  folder?: string;
};
export type ExecOptions = CommandInput<'sandbox.exec'> & {
  /** Throws a `CommandFailure` unless it exits with 0. */
  check?: boolean;
};

export const programFields = (program: Program) =>
  typeof program === 'string' ? { script: program } : { argv: program };

export const withEncodedInput = <Options extends { stdin?: string | Uint8Array }>(
  options: Options,
) =>
  options.stdin instanceof Uint8Array
    ? { ...options, stdin: Buffer.from(options.stdin).toString('base64'), stdinEncoding: 'base64' }
    : options;

class Handle implements AsyncDisposable {
  readonly id: string;
  readonly command: Methods<'command', 'id'>;
  readonly shell: Methods<'shell', 'id'>;
  readonly file: Methods<'file', 'id'>;
  readonly port: Methods<'port', 'id'>;
  readonly history: HistoryHandle;
  /** The interpreter's contexts, each with variables of its own. */
  readonly context: Contexts;
  /** The screen, mouse and keyboard of the `desktop` template. */
  readonly desktop: Desktop;
  readonly #client: Client;
  readonly #orphans: Orphans;
  #info?: Sandbox;

  constructor(client: Client, orphans: Orphans, known: Sandbox | string) {
    const id = typeof known === 'string' ? known : known.id;
    [this.#client, this.#orphans, this.id] = [client, orphans, id];
    if (typeof known !== 'string') this.#info = known;
    const noting: Pick<Client, 'call'> = {
      call: async (name, request, options) => {
        const result = await client.call(name, request, options);
        const seen = api[name].result === record ? (result as Sandbox) : undefined;
        if (seen?.id === id && seen.sequence >= (this.#info?.sequence ?? 0)) this.#info = seen;
        return result;
      },
    };
    this.command = methodsOf(noting, 'command', { id });
    this.shell = methodsOf(noting, 'shell', { id });
    this.file = methodsOf(noting, 'file', { id });
    this.port = methodsOf(noting, 'port', { id });
    this.history = historyHandle(client, id);
    this.context = new Contexts(client, id);
    this.desktop = new Desktop(this);
    extend(this, methodsOf(noting, 'sandbox', { id }));
  }

  /** The newest record that this handle has been sent. `get()` asks for the present one. */
  get info(): Sandbox {
    if (this.#info) return this.#info;
    throw new OffshootError(
      'invalid_request',
      `nothing is known of ${this.id} yet: call get() first`,
    );
  }

  /** Runs a command to its end. An abort kills it, unless you gave an `idempotencyKey`. */
  async exec(program: Program, { check, ...options }: ExecOptions = {}): Promise<CommandResult> {
    const isKillable = options.signal && typeof options.idempotencyKey !== 'string';
    const result = await (isKillable
      ? this.#execKillable(program, options)
      : this.#exec(program, options));
    if (check && !(result.outcome === 'exited' && result.exitCode === 0))
      throw new CommandFailure(result);
    return result;
  }

  /** Starts a command in the background. */
  async spawn(program: Program, options: SpawnOptions = {}): Promise<CommandHandle> {
    const { commandId, pid } = await this.#start(program, options);
    return commandHandle(this.#client, { id: this.id, commandId }, pid);
  }

  /** Starts a login shell, or `program`, on a terminal of 80 by 24, with its input open. */
  terminal({
    program = LOGIN_SHELL,
    pty = { cols: 80, rows: 24 },
    openStdin = true,
    ...options
  }: SpawnOptions & { program?: Program } = {}): Promise<CommandHandle> {
    return this.spawn(program, { ...options, pty, openStdin });
  }

  /** A handle on a command that was started earlier: by another process, say, or before a fork. */
  attach(commandId: string): CommandHandle {
    return commandHandle(this.#client, { id: this.id, commandId }, null);
  }

  readFile(path: string, options?: ReadOptions): Promise<Buffer> {
    return readFile(this.#client, { id: this.id, path }, options);
  }

  async readText(path: string, options?: ReadOptions): Promise<string> {
    return (await this.readFile(path, options)).toString();
  }

  /** Replaces a file, and makes its folders. A stream, or over 512 KiB, needs the HTTP door. */
  writeFile(path: string, content: Content, options?: WriteOptions): Promise<FileEntry> {
    return writeFile(this.#client, { id: this.id, path }, content, options);
  }

  /** A file of any size, as a stream from the HTTP door. */
  download(
    path: string,
    { signal, traceparent, ...fields }: FileOptions & { offset?: number } = {},
  ): Promise<Readable> {
    return this.#client.download({ ...fields, id: this.id, path }, { signal, traceparent });
  }

  /** The changes in a folder, from when the promise settles. It waits through a pause. */
  watch(path: string, options: Input<'watch.start', 'id' | 'path'> = {}): Promise<WatchHandle> {
    const start = async (input: typeof options) => {
      const { watchId } = await invoke(this.#client, 'watch.start', input, { id: this.id, path });
      return watchHandle(this.#client, this.#orphans, { id: this.id, watchId }, options);
    };
    return this.#orphans.guard(options, start, async (watch) => watch[Symbol.asyncDispose]());
  }

  /** Keeps a file or a folder as an artifact, which outlives the sandbox. */
  export(
    path: string,
    options?: Input<'artifact.create', 'id' | 'path'>,
  ): Promise<ResultOf<'artifact.create'>> {
    return invoke(this.#client, 'artifact.create', options, { id: this.id, path });
  }

  /** A connection to a TCP port in the guest. It waits for a listener, unless `wait` is false. */
  tunnel(
    port: number,
    { signal, traceparent, ...fields }: StreamOptions & { wait?: boolean } = {},
  ): Promise<Duplex> {
    return this.#client.tunnel({ ...fields, id: this.id, port }, { signal, traceparent });
  }

  /** Runs code in the `interpreter` template. An exception in it is the result's `error`. */
  runCode(code: string, options?: CodeOptions): Promise<Execution> {
    return runCode(this.#client, this.id, code, options);
  }

  /** What `runCode` gathers, as it comes. Leaving the loop interrupts the code. */
  streamCode(code: string, options?: CodeOptions): AsyncGenerator<CodeEvent, void> {
    return streamCode(this.#client, this.id, code, options);
  }

  /** Runs a verifier in a throwaway copy that has no network, and gives its reward. */
  async grade(program: Program, { folder, ...options }: GradeOptions = {}): Promise<Grade> {
    const { signal, traceparent } = options;
    const hidden = folder !== undefined && {
      archive: await uploadFolder(this.#client, folder, { signal, traceparent }),
    };
    const bound = { id: this.id, ...programFields(program), ...hidden };
    return invoke(this.#client, 'sandbox.grade', withEncodedInput(options), bound);
  }

  /** Makes running copies. Disposing of the array deletes them all. */
  fork(options: Input<'sandbox.fork', 'id'> = {}): Promise<Forks> {
    const fork = async (input: typeof options) => {
      const { sandboxes } = await invoke(this.#client, 'sandbox.fork', input, { id: this.id });
      const forks = sandboxes.map((each) =>
        sandboxHandle(this.#client, this.#orphans, each),
      ) as Forks;
      return Object.assign(forks, { [Symbol.asyncDispose]: () => disposeOfAll(forks) });
    };
    return this.#orphans.guard(options, fork, disposeOfAll);
  }

  /** Deletes the sandbox, if it is still there. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#client.call('sandbox.delete', { id: this.id }).catch(ignoring('not_found'));
  }

  #start(program: Program, options: SpawnOptions): Promise<ResultOf<'command.start'>> {
    const bound = { id: this.id, ...programFields(program) };
    return this.#orphans.guard(
      options,
      (input) => invoke(this.#client, 'command.start', withEncodedInput(input), bound),
      ({ commandId }) => this.attach(commandId).kill('SIGKILL'),
    );
  }

  async #exec(program: Program, options: ExecOptions): Promise<CommandResult> {
    const bound = { id: this.id, ...programFields(program) };
    const { outcome, cause, ...result } = await invoke(
      this.#client,
      'sandbox.exec',
      withEncodedInput(options),
      bound,
    );
    if (outcome !== 'sandbox_lost') return { outcome, ...result };
    throw new OffshootError('sandbox_lost', `${this.id} was lost: ${cause}`);
  }

  /** `sandbox.exec` names its command only when that has ended, which is too late to kill it. */
  async #execKillable(
    program: Program,
    { skipStep, ...options }: ExecOptions,
  ): Promise<CommandResult> {
    const { signal, traceparent } = options;
    const timeoutMs =
      options.timeoutMs ?? api['sandbox.exec'].request.shape.timeoutMs.parse(undefined);
    const { commandId, history } = await this.#start(program, { ...options, timeoutMs });
    const command = this.attach(commandId);
    try {
      const result = await command.wait({ signal, traceparent });
      if (!history || skipStep) return result;
      const ref = { id: this.id, commandId };
      return { ...result, ...(await stepAfter(this.#client, ref, { signal, traceparent })) };
    } catch (error) {
      if (signal?.aborted) this.#orphans.undo(command.kill('SIGKILL'));
      throw error;
    }
  }
}

/** One sandbox. It also has each `sandbox.*` operation, such as `pause`, `resume` and `snapshot`. */
export type SandboxHandle = Handle & Omit<Methods<'sandbox', 'id'>, keyof Handle>;
export type Forks = [SandboxHandle, ...SandboxHandle[]] & AsyncDisposable;

/** One failure does not keep the others from being deleted. */
async function disposeOfAll(handles: SandboxHandle[]): Promise<void> {
  const outcomes = await Promise.allSettled(handles.map((each) => each[Symbol.asyncDispose]()));
  const failed = outcomes.find((outcome) => outcome.status === 'rejected');
  if (failed) throw failed.reason;
}

export const sandboxHandle = (client: Client, orphans: Orphans, known: Sandbox | string) =>
  new Handle(client, orphans, known) as SandboxHandle;
