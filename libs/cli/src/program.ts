import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { Command } from 'commander';
import { addArtifactCommands } from './commands/artifact';
import { addAuditCommand } from './commands/audit';
import { addConfineCommands } from './commands/confine';
import { addConsoleCommand } from './commands/console';
import { addDiffCommand } from './commands/diff';
import { addExecCommands } from './commands/exec';
import { addGradeCommand } from './commands/grade';
import { addGroupCommands } from './commands/group';
import { addHistoryCommands } from './commands/history';
import { addJobCommands } from './commands/job';
import { addKeyCommands } from './commands/key';
import { addMcpCommand } from './commands/mcp';
import { addOperateCommands } from './commands/operate';
import { addPortCommands } from './commands/port';
import { addProjectCommands } from './commands/project';
import { addSandboxCommands } from './commands/sandbox';
import { addSecretCommands } from './commands/secret';
import { addStackCommands } from './commands/stack';
import { addStateCommands } from './commands/state';
import { addStoreCommands } from './commands/store';
import { addTemplateCommands } from './commands/template';
import { addTraceCommand, addTraceFlags } from './commands/trace';
import { addTransferCommands } from './commands/transfer';
import { addUsageCommands } from './commands/usage';
import { addVolumeCommands } from './commands/volume';
import { addCompletionCommands } from './help/completion';
import { addExamples } from './help/examples';
import { acceptPrefixes } from './help/prefixes';

/** Every command and flag. `printTrace` is for when the command has ended. */
export function makeProgram() {
  const manifest = readFileSync(join(checkoutRoot(), 'package.json'), 'utf8');
  const program = new Command('offshoot')
    .description('microVM sandboxes that start, pause, resume and fork')
    .version((JSON.parse(manifest) as { version: string }).version)
    .enablePositionalOptions()
    .configureOutput({ outputError: (text, write) => write(text.replace(/^error:/, 'offshoot:')) })
    .exitOverride();
  addStackCommands(program.commandsGroup('Stack:'));
  addConsoleCommand(program);
  addCompletionCommands(program);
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
  acceptPrefixes(program);
  addExamples(program);
  return { program, printTrace };
}
