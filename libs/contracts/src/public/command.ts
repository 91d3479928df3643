import * as z from 'zod';
import {
  count,
  durationMs,
  encodedIn,
  encoding,
  environment,
  guestPath,
  guestUser,
  MAX_OUTPUT_BYTES,
  name,
  nothing,
  reference,
  text,
  waitMs,
} from '../fields';
import { changes, reads } from './operation';

export const DEFAULT_EXEC_TIMEOUT_MS = 3600_000;
/** Linux refuses a longer argument. */
const argument = text(128 * 1024 - 1);

export const SIGNALS = [
  'SIGHUP',
  'SIGINT',
  'SIGQUIT',
  'SIGABRT',
  'SIGKILL',
  'SIGUSR1',
  'SIGUSR2',
  'SIGPIPE',
  'SIGALRM',
  'SIGTERM',
  'SIGCONT',
  'SIGSTOP',
  'SIGTSTP',
  'SIGWINCH',
] as const;

const cells = z.int().min(1).max(0xffff);
const terminalSize = { cols: cells, rows: cells };

export const commandFields = {
  id: reference,
  /** Literal words: nothing in them is expanded. */
  argv: z.array(argument).min(1).max(65_536).optional(),
  /** Shell text, for bash or else sh. */
  script: argument.optional(),
  user: guestUser.optional(),
  cwd: guestPath.optional(),
  env: environment.optional(),
  stdin: z.string().optional(),
  stdinEncoding: encoding.default('utf8'),
  pty: z.strictObject(terminalSize).optional(),
  /** A named shell, which keeps its folder and exports from one command to the next. */
  shell: name.optional(),
};

export function checkCommand(
  request: { argv?: string[]; script?: string; stdin?: string },
  context: z.RefinementCtx,
) {
  if ((request.argv === undefined) === (request.script === undefined)) {
    context.addIssue({ code: 'custom', message: 'give exactly one of "argv" and "script"' });
  }
  encodedIn('stdin', 'stdinEncoding')(request, context);
}

export const commandExit = z.object({
  outcome: z.enum(['exited', 'signalled', 'timeout', 'out_of_memory']),
  /** Null unless the process exited by itself. */
  exitCode: z.number().nullable(),
  signal: z.string().nullable(),
  /** Running time: a pause does not count. */
  durationMs: count,
});
export type CommandExit = z.infer<typeof commandExit>;

export const execResult = z.object({
  commandId: z.string(),
  ...commandExit.shape,
  outcome: z.enum([...commandExit.shape.outcome.options, 'sandbox_lost']),
  /** The start of the output, as UTF-8. `command.read` gives all of it, as bytes. */
  stdout: z.string(),
  stderr: z.string(),
  truncated: z.boolean(),
  stdoutBytes: count,
  stderrBytes: count,
  /** Why the sandbox was lost, for that outcome. */
  cause: z.string().nullable(),
  /** The step that it made, if its sandbox keeps history. */
  step: count.optional(),
  /** Why it made none, or one that has no state to go back to. */
  stepFailure: z.string().optional(),
});
export type ExecResult = z.infer<typeof execResult>;

const outputPage = z.object({
  /** Base64. */
  data: z.string(),
  /** Where `data` starts: past the offset asked for, if the guest dropped output. */
  offset: count,
  next: count,
  totalBytes: count,
});

const command = { id: reference, commandId: reference };

export const commandApi = {
  'sandbox.exec': changes(
    'vm-host',
    z
      .strictObject({
        ...commandFields,
        timeoutMs: durationMs.default(DEFAULT_EXEC_TIMEOUT_MS),
        /** Makes no step, although the sandbox keeps history. */
        skipStep: z.boolean().optional(),
      })
      .superRefine(checkCommand),
    execResult,
  ),
  'command.start': changes(
    'vm-host',
    z
      .strictObject({
        ...commandFields,
        timeoutMs: durationMs.optional(),
        /** Keeps stdin open for `command.write`. */
        openStdin: z.boolean().default(false),
        /** Makes the process wait for its reader, where it would otherwise lose output. */
        lossless: z.boolean().default(false),
        /** Shown by `command.list`. */
        tag: text(256).optional(),
      })
      .superRefine(checkCommand),
    z.object({
      commandId: z.string(),
      pid: z.number().nullable(),
      /** Its sandbox keeps history, so `history.record` can make a step of it once it has ended. */
      history: z.literal(true).optional(),
    }),
  ),
  'command.read': reads(
    'vm-host',
    z.strictObject({
      ...command,
      stdoutOffset: count.default(0),
      stderrOffset: count.default(0),
      maxBytes: count.max(MAX_OUTPUT_BYTES).default(MAX_OUTPUT_BYTES),
      waitMs,
      /** What ends the wait early. */
      until: z.enum(['output', 'end']).default('output'),
    }),
    z.object({
      stdout: outputPage,
      stderr: outputPage,
      exit: commandExit.nullable(),
      /** The command has ended, and this page reaches the end of both streams. */
      done: z.boolean(),
    }),
  ),
  'command.write': changes(
    'vm-host',
    z
      .strictObject({
        ...command,
        data: z.string().default(''),
        encoding: encoding.default('utf8'),
        /** Where `data` belongs in the input. Bytes that were taken before are then skipped. */
        offset: count.optional(),
        /** Closes the input once all of `data` is taken. */
        close: z.boolean().default(false),
        waitMs: waitMs.unwrap().default(10_000),
      })
      .superRefine(encodedIn('data', 'encoding')),
    /** Fewer bytes are accepted than were sent if the process stops reading for `waitMs`. */
    z.object({ acceptedBytes: count, offset: count }),
  ),
  'command.signal': changes(
    'vm-host',
    z.strictObject({
      ...command,
      signal: z.enum(SIGNALS).default('SIGTERM'),
      /** False signals the first process alone. */
      tree: z.boolean().default(true),
    }),
    nothing,
  ),
  'command.resize': changes('vm-host', z.strictObject({ ...command, ...terminalSize }), nothing),
  'command.list': reads(
    'vm-host',
    z.strictObject({ id: reference }),
    z.object({
      commands: z.array(
        z.object({
          commandId: z.string(),
          pid: z.number().nullable(),
          argv: z.array(z.string()),
          shell: z.string().nullable(),
          user: z.string(),
          cwd: z.string(),
          /** The variables that its request gave. */
          env: z.record(z.string(), z.string()),
          /** `argv` and `env` were shortened to 8 KiB. */
          clipped: z.boolean().default(false),
          tag: z.string().nullable(),
          pty: z.boolean(),
          stdoutBytes: count,
          stderrBytes: count,
          exit: commandExit.nullable(),
        }),
      ),
    }),
  ),
  'shell.list': reads(
    'vm-host',
    z.strictObject({ id: reference }),
    z.object({ shells: z.array(z.object({ name: z.string(), cwd: z.string() })) }),
  ),
  'shell.close': changes('vm-host', z.strictObject({ id: reference, name }), nothing),
};
