import { fstatSync, statSync } from 'node:fs';
import {
  hasCode,
  type Client,
  type CommandExit,
  type CommandRef,
  type RequestOf,
  type ResultOf,
} from '@offshoot/sdk';
import { Interrupted } from '../exit-codes';
import { note } from '../output';
import { onEndingSignals, type EndingSignal } from '../signals';
import { scaled } from '../time-scale';
import type { Sink } from './sinks';
import { onResize, setRaw, terminalSize } from './terminal';

/** How long a command gets to end once nobody is there for it: after SIGTERM, SIGHUP or SIGPIPE. */
const GRACE_MS = { SIGTERM: 10_000, SIGHUP: 10_000, SIGPIPE: 2000 };
const SIGNAL_TIMEOUT_MS = 10_000;
/** So many presses of Ctrl-C within this time kill a command that ignores them. */
const INSISTENCE = { presses: 3, withinMs: 5000 };

type Signal = EndingSignal | 'SIGPIPE';

export interface AttachOptions {
  sink: Sink;
  stdin: boolean;
  /** Hears of the command as soon as it has started. */
  started?(command: ResultOf<'command.start'>): void;
}

function stdinIsEmpty(): boolean {
  const stats = fstatSync(0);
  return stats.isCharacterDevice() && stats.rdev === statSync('/dev/null').rdev;
}

/** One guest command, joined to this process's input and signals until it ends. */
class Attachment {
  private readonly stop = new AbortController();
  private readonly starting: Promise<ResultOf<'command.start'>>;
  private readonly command: Promise<CommandRef>;
  private readonly timers: NodeJS.Timeout[] = [];
  private presses: number[] = [];
  /** Why we killed the command. Its end is then our doing, and not its result. */
  private reason?: Error;

  constructor(
    private readonly client: Client,
    private readonly request: RequestOf<'command.start'>,
  ) {
    const { signal } = this.stop;
    this.starting = client.call('command.start', { ...request, lossless: true }, { signal });
    this.command = this.starting.then(({ commandId }) => ({ id: request.id, commandId }));
  }

  async run(options: AttachOptions): Promise<CommandExit> {
    const { signal } = this.stop;
    const undo = [onEndingSignals((name) => this.forward(name))];
    const givenUp = new Promise<never>((_, reject) => {
      signal.addEventListener('abort', () => reject(signal.reason as Error));
    });
    try {
      // A full stdout holds `converse` up, and must not keep us from giving up.
      return await Promise.race([this.converse(options, undo), givenUp]);
    } finally {
      this.stop.abort();
      this.timers.forEach(clearTimeout);
      undo.forEach((step) => step());
      setRaw(false);
    }
  }

  private async converse(options: AttachOptions, undo: (() => void)[]): Promise<CommandExit> {
    const { client, request } = this;
    const { signal } = this.stop;
    const command = await this.command;
    options.started?.(await this.starting);
    const raw = request.pty !== undefined && request.openStdin === true;
    const resize = () =>
      client.call('command.resize', { ...command, ...terminalSize() }, { signal }).catch(() => {
        // The command has ended, or is paused and gets its size when it is resumed.
      });
    if (request.pty) undo.push(onResize(() => void resize()));
    setRaw(raw);
    if (request.openStdin) {
      client.feed(command, process.stdin, { signal }).catch((error: Error) => {
        // Following the output meets these two as well, and reports them in their turn.
        if (!hasCode(error, 'sandbox_lost', 'not_found')) void this.giveUp(error);
      });
    }

    const closed = new Set<string>();
    for await (const event of client.follow(command, { signal })) {
      if (event.type === 'exit') {
        if (this.reason) throw this.reason;
        return event.exit;
      }
      if (event.type === 'dropped') {
        await this.giveUp(new Error(`${event.bytes} bytes of ${event.stream} were lost`));
      } else if (event.type === 'paused') {
        setRaw(false);
        if (process.stderr.isTTY) note(`${command.id} is paused; waiting until it is resumed`);
      } else if (event.type === 'resumed') {
        setRaw(raw);
        if (request.pty) void resize();
      } else if (!closed.has(event.stream)) {
        try {
          await options.sink(event.stream, event.data);
        } catch (error) {
          closed.add(event.stream);
          const { code, message } = error as NodeJS.ErrnoException;
          if (code === 'EPIPE' || code === 'ECONNRESET') this.forward('SIGPIPE');
          else await this.giveUp(new Error(`cannot write to ${event.stream}: ${message}`));
        }
      }
    }
    throw new Error('the output ended before the command did');
  }

  private forward(signal: Signal): void {
    const interrupted = new Interrupted(signal);
    if (signal === 'SIGINT' || signal === 'SIGQUIT') {
      const now = performance.now();
      this.presses = [...this.presses.filter((at) => now - at < INSISTENCE.withinMs), now];
      if (this.presses.length >= INSISTENCE.presses) return void this.giveUp(interrupted);
    } else {
      this.timers.push(setTimeout(() => void this.giveUp(interrupted), scaled(GRACE_MS[signal])));
    }
    this.send(signal).catch((error: Error) => {
      if (this.stop.signal.aborted) return;
      note(`${signal} did not reach the command: ${error.message}`);
      this.stop.abort(interrupted);
    });
  }

  private async send(name: Signal | 'SIGKILL'): Promise<void> {
    const signal = AbortSignal.timeout(scaled(SIGNAL_TIMEOUT_MS));
    const late = new Promise<never>((_, reject) => {
      signal.addEventListener('abort', () => reject(new Error('the stack does not answer')));
    });
    const command = await Promise.race([this.command, late]);
    await this.client.call('command.signal', { ...command, signal: name }, { signal });
  }

  /** Kills the command, which would otherwise wait for a reader for ever, and stops. */
  private async giveUp(reason: Error): Promise<void> {
    if (this.stop.signal.aborted) return;
    this.reason ??= reason;
    // What keeps the signal from the command is most often `reason` itself.
    await this.send('SIGKILL').catch(() => undefined);
    this.stop.abort(reason);
  }
}

/** Runs a command with this process's stdin and signals, and returns how it ended. */
export function attach(
  client: Client,
  request: RequestOf<'command.start'>,
  options: AttachOptions,
): Promise<CommandExit> {
  const openStdin = options.stdin && (request.pty !== undefined || !stdinIsEmpty());
  return new Attachment(client, { ...request, openStdin }).run(options);
}
