import { Command, CommanderError } from 'commander';
import { addStackCommands } from './commands/stack';
import { note } from './output';

const program = new Command('offshoot').exitOverride();
addStackCommands(program);
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);
try {
  await program.parseAsync();
} catch (error) {
  if (!(error instanceof CommanderError)) note((error as Error).message);
  process.exitCode = error instanceof CommanderError ? error.exitCode : 1;
}
process.stdout.write('', () => process.stderr.write('', () => process.exit()));
