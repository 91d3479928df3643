import { SIGNALS } from '@offshoot/contracts';
import {
  hasCode,
  OutputHead,
  stepAfter,
  type Client,
  type CommandExit,
  type CommandRef,
  type ExecResult,
  type RequestOf,
  type ResultOf,
} from '@offshoot/sdk';
import { InvalidArgumentError, Option, type Command } from 'commander';
import { call } from '../calls';
import { openClient } from '../client';
import { describeExit, EXIT_PLATFORM } from '../exit-codes';
import { jsonFlag, pairs, seconds, type Pairs } from '../flags';
import { note, printResult, type JsonFlag } from '../output';
import { attach } from '../run/attach';
import { ownStreams, type Sink } from '../run/sinks';
import { terminalSize } from '../run/terminal';
import { withThrowawaySandbox } from '../run/throwaway';
import { recordCommand } from '../trace/recording';
import { addShapeFlags, shapeOf, type ShapeFlags } from './sandbox-flags';
import { upIfNeeded } from './stack';
import { templateFor } from './template';

/** These exit with a guest command's code, and so with 125 for a failure of their own. */
export const PASS_THROUGH_COMMANDS = ['run', 'exec', 'shell', 'logs'];

export interface PlaceFlags {
  user?: string;
  cwd?: string;
  env?: Pairs;
}

interface CommandFlags extends JsonFlag, PlaceFlags {
  timeout?: number;
  shell?: string;
  tty?: boolean;
  stdin?: boolean;
  /** Ends with a step, if the sandbox keeps history. */
  step?: boolean;
}

type Program = { argv: string[] } | { script: string };

function startRequest(id: string, program: Program, flags: CommandFlags) {
  const { user, cwd, env, shell, timeout: timeoutMs } = flags;
  const pty = flags.tty ? terminalSize() : undefined;
  return { id, ...program, user, cwd, env, shell, timeoutMs, pty };
}

/** Without `--`, a flag among the command's words would be taken from it without a word. */
export function wholeCommand(argv: string[]): { argv: string[] } {
  if (process.argv.slice(-argv.length).every((word, index) => word === argv[index])) {
    return { argv };
  }
  throw new Error('put -- before the command, and the flags of offshoot before that');
}

function finish(exit: CommandExit): void {
  const { code, message } = describeExit(exit);
  if (message) note(message);
  recordCommand(exit.durationMs);
  process.exitCode = code;
}

async function execute(client: Client, request: RequestOf<'command.start'>, flags: CommandFlags) {
  const stdin = flags.stdin ?? true;
  const head = new OutputHead();
  const sink = flags.json ? head.sink : ownStreams;
  let [commandId, makesStep] = ['', false];
  const started = (command: ResultOf<'command.start'>) => {
    [commandId, makesStep] = [command.commandId, !!(command.history && flags.step)];
  };
  const print = (end: Omit<ExecResult, 'commandId' | keyof OutputHead['fields']>) =>
    printResult(flags, { commandId, ...end, ...head.fields } satisfies ExecResult, []);
  try {
    const exit = await attach(client, request, { sink, stdin, started });
    const step = makesStep ? await stepAfter(client, { id: request.id, commandId }) : {};
    if (step.stepFailure) note(`its state was not kept: ${step.stepFailure}`);
    print({ ...exit, cause: null, ...step });
    finish(exit);
  } catch (error) {
    if (commandId && hasCode(error, 'sandbox_lost')) {
      const unknown = { exitCode: null, signal: null, durationMs: 0 };
      print({ outcome: 'sandbox_lost', ...unknown, cause: error.message });
    }
    throw error;
  }
}

async function exec(id: string, argv: string[], flags: CommandFlags & { detach?: boolean }) {
  const request = startRequest(id, wholeCommand(argv), flags);
  const client = await openClient();
  if (!flags.detach) return execute(client, request, flags);
  const started = await client.call('command.start', request);
  printResult(flags, started, [started.commandId]);
}

async function run(text: string, argv: string[], flags: CommandFlags & ShapeFlags) {
  const program = wholeCommand(argv);
  await upIfNeeded();
  const client = await openClient();
  const template = await templateFor(client, text, flags);
  await withThrowawaySandbox(client, { template, ...shapeOf(flags) }, (id) =>
    execute(client, startRequest(id, program, flags), flags),
  );
}

async function shell(id: string, flags: CommandFlags) {
  // The guest runs a script with bash if it has one. On a terminal, piped input would be echoed,
  // and its end could go unseen.
  const login = { script: 'exec "${BASH:-sh}" -l' };
  const tty = flags.tty ?? process.stdin.isTTY;
  await execute(await openClient(), startRequest(id, login, { ...flags, tty }), {
    ...flags,
    step: true,
  });
}

/** Passes on the output so far, or with `follow` all of it. Null if the command still runs. */
async function replay(client: Client, command: CommandRef, follow: boolean, sink: Sink) {
  const now = await client.call('command.read', { ...command, maxBytes: 0 });
  const left = { stdout: now.stdout.totalBytes, stderr: now.stderr.totalBytes };
  const isCaughtUp = () => !follow && left.stdout <= 0 && left.stderr <= 0;
  if (isCaughtUp()) return now.exit;
  for await (const event of client.follow(command)) {
    if (event.type === 'exit') return event.exit;
    if (event.type === 'dropped') {
      note(`the guest no longer has ${event.bytes} bytes of ${event.stream}`);
      left[event.stream] -= event.bytes;
    } else if (event.type === 'output') {
      await sink(event.stream, event.data);
      left[event.stream] -= event.data.length;
    }
    if (isCaughtUp()) break;
  }
  return now.exit;
}

async function logs(id: string, commandId: string, flags: JsonFlag & { follow?: boolean }) {
  const head = new OutputHead();
  const sink = flags.json ? head.sink : ownStreams;
  const exit = await replay(await openClient(), { id, commandId }, flags.follow ?? false, sink);
  printResult(flags, { commandId, exit, ...head.fields }, []);
  if (!flags.follow) return;
  if (exit) finish(exit);
  else process.exitCode = EXIT_PLATFORM;
}

function signalName(text: string) {
  const name = SIGNALS.find((known) => [known, known.slice(3)].includes(text.toUpperCase()));
  if (name) return name;
  throw new InvalidArgumentError(`It must be one of ${SIGNALS.join(', ')}.`);
}

export const addPlaceFlags = (command: Command) =>
  command
    .option('--user <U>', "the guest user (default: the template's)")
    .option('--cwd <DIR>', 'the folder to start in')
    .option('--env <NAME[=VALUE]>', 'set a variable; repeatable', pairs(process.env));

const addTerminalFlags = (command: Command) =>
  addPlaceFlags(command).option('--tty', 'give it a terminal');

const addCommandFlags = (command: Command) =>
  addTerminalFlags(command)
    .option('--timeout <S>', 'kill it after this much running time, and exit with 124', seconds)
    .option('--no-stdin', 'give it no input, and leave stdin unread')
    .addOption(new Option('--json', 'print the outcome and the start of the output as JSON'));

export function addExecCommands(program: Command): void {
  addShapeFlags(addCommandFlags(program.command('run <TEMPLATE> <CMD...>')))
    .usage('TEMPLATE [options] -- CMD...')
    .description('run a command in a new sandbox, then delete it; starts a local stack if need be')
    .action(run);
  addCommandFlags(program.command('exec <ID> <CMD...>'))
    .usage('ID [options] -- CMD...')
    .description('run a command in a sandbox')
    .option('--shell <NAME>', 'run it in a named shell, which keeps its folder and exports')
    .option('--no-step', 'make no step, although the sandbox keeps history')
    .option('--detach', 'leave it running, and print its id for `logs` and `kill`')
    .action(exec);
  addTerminalFlags(program.command('shell <ID>'))
    .description('open a login shell in a sandbox')
    .action(shell);
  program
    .command('logs <ID> <COMMAND_ID>')
    .description("print a detached command's output")
    .option('-f, --follow', 'go on until it ends, and exit with its code')
    .addOption(jsonFlag())
    .action(logs);
  program
    .command('kill <ID> <COMMAND_ID>')
    .description('signal a detached command and its children')
    .option('--signal <NAME>', 'the signal', signalName, 'SIGTERM')
    .action(async (id: string, commandId: string, flags: { signal: (typeof SIGNALS)[number] }) => {
      await call('command.signal', { id, commandId, signal: flags.signal });
    });
}
