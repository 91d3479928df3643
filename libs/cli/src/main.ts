import { hasCode, OffshootError } from '@offshoot/sdk';
import { CommanderError } from 'commander';
import { PASS_THROUGH_COMMANDS } from './commands/exec';
import { EXIT_FAILURE, EXIT_PLATFORM, Interrupted, signalExitCode } from './exit-codes';
import { adviceOn } from './help/advice';
import { note } from './output';
import { makeProgram } from './program';
import { guestLine } from './progress/display';

const { program, printTrace } = makeProgram();
const failureCode = PASS_THROUGH_COMMANDS.includes(process.argv[2] ?? '')
  ? EXIT_PLATFORM
  : EXIT_FAILURE;
const isBrokenPipe = (error: unknown) => (error as NodeJS.ErrnoException).code === 'EPIPE';

function report(error: unknown): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : failureCode;
  if (error instanceof Interrupted) return signalExitCode(error.signal);
  if (isBrokenPipe(error)) return signalExitCode('SIGPIPE');
  const code = error instanceof OffshootError ? ` (${error.code})` : '';
  const message = error instanceof Error ? error.message : String(error);
  // Only this error has more lines: the end of what a guest wrote.
  const [cause = '', ...output] = hasCode(error, 'build_failed')
    ? message.trimEnd().split('\n')
    : [message];
  note(`${output.length > 0 ? cause.replace(/:$/, '') : cause}${code}`);
  for (const line of output) process.stderr.write(`${guestLine(line)}\n`);
  return failureCode;
}

// A reader that has gone must not end a supervisor, or a command that has clearing up to do.
process.stderr.on('error', () => undefined);
let outputError: Error | undefined;
process.stdout.on('error', (error: Error) => (outputError ??= error));
// Node's own code for a crash, 1, could pass for a guest command's.
process.on('uncaughtException', (error) => {
  process.stderr.write(`offshoot: an internal error occurred\n${error.stack}\n`);
  process.exit(failureCode);
});

const interrupted = await program.parseAsync().then(
  () => false,
  async (error: unknown) => {
    process.exitCode = report(error);
    const advice = await adviceOn(error);
    if (advice) note(advice);
    return error instanceof Interrupted;
  },
);

await printTrace(interrupted);

// An open stdin or connection must not keep us, but output still on its way must, unless a signal
// has said otherwise.
if (!interrupted) {
  for (const stream of [process.stdout, process.stderr]) {
    await new Promise((flushed) => stream.write('', () => setImmediate(flushed)));
  }
  if (outputError && !isBrokenPipe(outputError) && !process.exitCode) {
    process.exitCode = report(outputError);
  }
}
process.exit();
