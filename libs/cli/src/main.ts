import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { hasCode, OffshootError } from '@offshoot/sdk';
import { Command, CommanderError } from 'commander';
import { addArtifactCommands } from './commands/artifact';
import { addAuditCommand } from './commands/audit';
import { addConfineCommands } from './commands/confine';
import { addExecCommands, PASS_THROUGH_COMMANDS } from './commands/exec';
import { addDiffCommand } from './commands/diff';
import { addGradeCommand } from './commands/grade';
import { addGroupCommands } from './commands/group';
import { addHistoryCommands } from './commands/history';
import { addJobCommands } from './commands/job';
import { addKeyCommands } from './commands/key';
import { addMcpCommand } from './commands/mcp';
import { addOperateCommands } from './commands/operate';
import { addPortCommands } from './commands/port';
import { addProjectCommands } from './commands/project';
import { addSandboxCommands, addStateCommands } from './commands/sandbox';
import { addSecretCommands } from './commands/secret';
import { addStackCommands } from './commands/stack';
import { addStoreCommands } from './commands/store';
import { addTemplateCommands } from './commands/template';
import { addTraceCommand, addTraceFlags } from './commands/trace';
import { addTransferCommands } from './commands/transfer';
import { addUsageCommands } from './commands/usage';
import { addVolumeCommands } from './commands/volume';
import { EXIT_FAILURE, EXIT_PLATFORM, Interrupted, signalExitCode } from './exit-codes';
import { note } from './output';
import { guestLine } from './progress/display';

const manifest = readFileSync(join(checkoutRoot(), 'package.json'), 'utf8');
const program = new Command('offshoot')
  .description('microVM sandboxes that start, pause, resume and fork')
  .version((JSON.parse(manifest) as { version: string }).version)
  .enablePositionalOptions()
  .configureOutput({ outputError: (text, write) => write(text.replace(/^error:/, 'offshoot:')) })
  .exitOverride();
addStackCommands(program.commandsGroup('Stack:'));
addExecCommands(program.commandsGroup('Use:'));
addSandboxCommands(program);
addTransferCommands(program);
addPortCommands(program);
addConfineCommands(program);
addMcpCommand(program);
addStateCommands(program.commandsGroup('State:'));
addVolumeCommands(program);
addArtifactCommands(program);
addHistoryCommands(program.commandsGroup('Episodes:'));
addDiffCommand(program);
addGradeCommand(program);
addGroupCommands(program);
addTemplateCommands(program.commandsGroup('Templates:'));
addJobCommands(program);
addOperateCommands(program.commandsGroup('Operate:'));
addStoreCommands(program);
addTraceCommand(program);
addProjectCommands(program.commandsGroup('Share and bill:'));
addKeyCommands(program);
addSecretCommands(program);
addAuditCommand(program);
addUsageCommands(program);
const printTrace = addTraceFlags(program);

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
  (error: unknown) => {
    process.exitCode = report(error);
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
