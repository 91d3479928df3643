import type { CallToolResult } from '@modelcontextprotocol/sdk/types.js';
import { api } from '@offshoot/contracts';
import type { CommandExit, CommandHandle, ResultOf } from '@offshoot/sdk';
import * as z from 'zod';
import { Excerpt, json, MAX_TEXT_BYTES, said, sections, text } from './content';
import { DEFAULT_TIMEOUT_MS, sandboxTool, timeLimit } from './tool';

const start = api['command.start'].request.shape;
const read = api['command.read'].request.shape;
const commandId = read.commandId.describe('From run_command');

type Page = ResultOf<'command.read'>;

function ending({ outcome, exitCode, signal }: CommandExit): string {
  return {
    exited: `It exited with ${exitCode}.`,
    signalled: `It was ended by ${signal}.`,
    timeout:
      'It ran out of time, and was killed. Give a longer timeoutMs, or run it in the background.',
    out_of_memory: 'It ran out of memory.',
  }[outcome];
}

/** The start and the end of one stream, from `from`. The middle never leaves the guest. */
async function excerptOf(
  command: CommandHandle,
  page: Page,
  stream: 'stdout' | 'stderr',
  from: number,
  signal: AbortSignal,
) {
  const excerpt = new Excerpt();
  const add = ({ data, offset, next }: Page[typeof stream]) => {
    if (offset > from) excerpt.skip(offset - from);
    excerpt.add(Buffer.from(data, 'base64'));
    from = next;
  };
  add(page[stream]);
  const { totalBytes } = page[stream];
  if (from < totalBytes) {
    const offset = Math.max(from, totalBytes - MAX_TEXT_BYTES / 2);
    add(
      (await command.read({ [`${stream}Offset`]: offset, maxBytes: totalBytes - offset, signal }))[
        stream
      ],
    );
  }
  return excerpt;
}

/** Waits up to `waitMs` for the command's end, and tells of it and of its output. */
async function report(
  command: CommandHandle,
  input: { stdoutOffset: number; stderrOffset: number; waitMs: number },
  signal: AbortSignal,
): Promise<{ exit: CommandExit | null; result: CallToolResult }> {
  const page = await command.read({ ...input, until: 'end', maxBytes: MAX_TEXT_BYTES, signal });
  const { exit, stdout, stderr } = page;
  const output = sections({
    stdout: await excerptOf(command, page, 'stdout', input.stdoutOffset, signal),
    stderr: await excerptOf(command, page, 'stderr', input.stderrOffset, signal),
  });
  const status = exit
    ? ending(exit)
    : `It is still running. For what comes next, give stdoutOffset=${stdout.totalBytes} and stderrOffset=${stderr.totalBytes}.`;
  const isError = exit !== null && !(exit.outcome === 'exited' && exit.exitCode === 0);
  return { exit, result: { isError, content: [text(status), ...output] } };
}

export const commandTools = {
  run_command: sandboxTool({
    description:
      'Run a shell command in a sandbox, and return its exit code and output. Of long output, you get the start and the end.',
    effect: 'changes',
    input: {
      command: start.script.unwrap().describe('Shell text, for bash or else sh'),
      cwd: start.cwd,
      env: start.env,
      user: start.user.describe('Such as "root". The default is the template\'s.'),
      stdin: start.stdin,
      shell: start.shell.describe(
        'Commands that give the same name here keep their folder and exports',
      ),
      timeoutMs: timeLimit
        .optional()
        .describe(
          `It is killed after this long: by default ${DEFAULT_TIMEOUT_MS}, or never in the background`,
        ),
      background: z
        .boolean()
        .default(false)
        .describe('Return a commandId at once, for read_command and kill_command'),
    },
    async run(sandbox, { command: script, background, ...fields }, signal) {
      if (background)
        return json({ commandId: (await sandbox.spawn(script, { ...fields, signal })).commandId });
      const command = await sandbox.spawn(script, {
        timeoutMs: DEFAULT_TIMEOUT_MS,
        ...fields,
        signal,
      });
      try {
        for (;;) {
          const { exit, result } = await report(
            command,
            { stdoutOffset: 0, stderrOffset: 0, waitMs: DEFAULT_TIMEOUT_MS },
            signal,
          );
          if (exit) return result;
        }
      } finally {
        if (signal.aborted) await command[Symbol.asyncDispose]();
      }
    },
  }),
  read_command: sandboxTool({
    description: "Get a background command's output, and its exit code if it has ended.",
    effect: 'reads',
    input: {
      commandId,
      stdoutOffset: read.stdoutOffset,
      stderrOffset: read.stderrOffset,
      waitMs: read.waitMs.describe('How long to wait for its end'),
    },
    run: async (sandbox, { commandId, ...input }, signal) =>
      (await report(sandbox.attach(commandId), input, signal)).result,
  }),
  kill_command: sandboxTool({
    description: 'Signal a background command and its children.',
    effect: 'changes',
    input: { commandId, signal: api['command.signal'].request.shape.signal },
    async run(sandbox, { commandId, signal: name }, signal) {
      await sandbox.attach(commandId).kill(name, { signal });
      return said(`It was sent ${name}.`);
    },
  }),
};
