import {
  hasCode,
  MAX_CHUNK_BYTES,
  type CommandExit,
  type ExecResult,
  type ErrorCode,
  type RequestOf,
} from '@offshoot/contracts';
import { OutputHead } from '../output-head';
import type { Client, CommandEvent, CommandRef, StreamOptions } from '../types';
import { extend, invoke, methodsOf, refuseUnknown, type Input, type Methods } from './methods';

const MAX_STDERR_SHOWN = 1000;

/** How a command ended, and the start of its output. */
export type CommandResult = CommandExit & Omit<ExecResult, 'outcome' | 'cause'>;

/** A command that was run with `check` did not exit with 0. It is no fault of the platform. */
export class CommandFailure extends Error {
  override readonly name = 'CommandFailure';

  constructor(readonly result: CommandResult) {
    const how = {
      exited: `exited with ${result.exitCode}`,
      signalled: `was ended by ${result.signal}`,
      timeout: 'ran out of time',
      out_of_memory: 'ran out of memory',
    }[result.outcome];
    const said = result.stderr.trim().slice(-MAX_STDERR_SHOWN);
    super(`the command ${how}${said && `: ${said}`}`);
  }
}

/** Disposal has nothing to do for what is gone, and cannot reach into a paused sandbox. */
export function unlessOutOfReach(error: unknown): void {
  const codes: ErrorCode[] = ['not_found', 'wrong_state', 'sandbox_lost'];
  if (!hasCode(error, ...codes)) throw error;
}

class Command implements AsyncIterable<CommandEvent>, AsyncDisposable {
  readonly commandId: string;
  /** Null while it waits for its turn in a shell, and for a handle from `attach`. */
  readonly pid: number | null;
  readonly #client: Client;
  readonly #ref: CommandRef;
  #writing: Promise<unknown> = Promise.resolve();

  constructor(client: Client, ref: CommandRef, pid: number | null) {
    [this.#client, this.#ref, this.commandId, this.pid] = [client, ref, ref.commandId, pid];
  }

  /** Its output from the start, or from the offsets, and then its exit. It waits through a pause. */
  events(
    options: StreamOptions & { stdoutOffset?: number; stderrOffset?: number } = {},
  ): AsyncGenerator<CommandEvent, void> {
    const { stdoutOffset, stderrOffset, signal, traceparent, ...rest } = options;
    refuseUnknown(rest);
    return this.#client.follow(
      { ...this.#ref, stdoutOffset, stderrOffset },
      { signal, traceparent },
    );
  }

  [Symbol.asyncIterator](): AsyncGenerator<CommandEvent, void> {
    return this.events();
  }

  /** Waits for its end. An abort leaves it running. */
  async wait(options?: StreamOptions): Promise<CommandResult> {
    const head = new OutputHead();
    for await (const event of this.events(options)) {
      if (event.type === 'output') head.sink(event.stream, event.data);
      if (event.type === 'dropped') head.skip(event.stream, event.bytes);
      if (event.type === 'exit')
        return { commandId: this.commandId, ...event.exit, ...head.fields };
    }
    throw new Error('a command ended with no exit');
  }

  /** Adds to its input, after all earlier writes. It returns once the guest has taken every byte. */
  write(data: string | Uint8Array, options?: StreamOptions): Promise<void> {
    let rest = Buffer.from(data);
    return this.#inTurn(async () => {
      while (rest.length > 0) {
        const piece = {
          data: rest.subarray(0, MAX_CHUNK_BYTES).toString('base64'),
          encoding: 'base64',
        };
        rest = rest.subarray((await this.#send(piece, options)).acceptedBytes);
      }
    });
  }

  /** Closes its input, after all earlier writes and all of `source`. */
  end(source?: AsyncIterable<Uint8Array>, options?: StreamOptions): Promise<void> {
    return this.#inTurn(async () => {
      const { offset } = await this.#send({ close: !source }, options);
      if (source) await this.#client.feed({ ...this.#ref, offset }, source, options);
    });
  }

  /** Signals it and its children. */
  async kill(
    name: RequestOf<'command.signal'>['signal'] = 'SIGTERM',
    {
      signal,
      traceparent,
      idempotencyKey,
      ...fields
    }: Omit<Input<'command.signal'>, keyof CommandRef | 'signal'> & StreamOptions = {},
  ): Promise<void> {
    const request = { ...fields, ...this.#ref, signal: name };
    await this.#client.call('command.signal', request, { signal, traceparent, idempotencyKey });
  }

  /** Kills it and its children. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.kill('SIGKILL').catch(unlessOutOfReach);
  }

  #send(fields: object, options?: StreamOptions) {
    return invoke(this.#client, 'command.write', options, { ...this.#ref, ...fields });
  }

  #inTurn(work: () => Promise<void>): Promise<void> {
    const turn = this.#writing.then(work);
    // Its own caller hears of a failure.
    this.#writing = turn.catch(() => undefined);
    return turn;
  }
}

/** A command in the background. It also has each `command.*` operation, such as `resize`. */
export type CommandHandle = Command & Omit<Methods<'command', keyof CommandRef>, keyof Command>;

export const commandHandle = (client: Client, ref: CommandRef, pid: number | null): CommandHandle =>
  extend(new Command(client, ref, pid), methodsOf(client, 'command', ref));
