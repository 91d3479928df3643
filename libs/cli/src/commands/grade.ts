import { DEFAULT_GRADE_TIMEOUT_MS, GRADER_PATH } from '@offshoot/contracts';
import { Option, type Command } from 'commander';
import { openOffshoot } from '../calls';
import { EXIT_PLATFORM } from '../exit-codes';
import { jsonFlag, repeated, seconds } from '../flags';
import { note, printResult, type JsonFlag } from '../output';
import { addPlaceFlags, wholeCommand, type PlaceFlags } from './exec';
import { stepNumber } from './history';

interface GradeFlags extends JsonFlag, PlaceFlags {
  files?: string;
  timeout?: number;
  step?: number;
  keepProcesses?: boolean;
  path?: string[];
  template?: string;
  output?: string[];
}

async function grade(id: string, words: string[], flags: GradeFlags) {
  const { json, files: folder, timeout: timeoutMs, path: paths, output: outputs, ...rest } = flags;
  if (outputs && !json) throw new Error('--output goes with --json, which shows the files');
  const { argv } = wholeCommand(words);
  const sandbox = (await openOffshoot()).sandbox.attach(id);
  const result = await sandbox.grade(argv, { ...rest, folder, timeoutMs, paths, outputs });
  const { reward, outcome, cause, stdout, stderr } = result;
  if (!json) process.stderr.write(stdout + stderr);
  if (reward === null) {
    note(`there is no reward, after a fault of the platform: ${cause}`);
    process.exitCode = EXIT_PLATFORM;
  } else if (outcome !== 'exited') note(`the verifier ended with ${outcome}`);
  printResult(flags, result, reward === null ? [] : [String(reward)]);
}

export function addGradeCommand(program: Command): void {
  addPlaceFlags(program.command('grade <ID> <CMD...>'))
    .usage('ID [options] -- CMD...')
    .description('run a verifier in a throwaway copy with no network, and print its reward')
    .option('--files <DIR>', `a folder that appears at ${GRADER_PATH}, read-only`)
    .option(
      '--timeout <S>',
      `the verifier's (default: ${DEFAULT_GRADE_TIMEOUT_MS / 1000})`,
      seconds,
    )
    .option('--step <N>', 'grade it as it was at this step', stepNumber)
    .addOption(new Option('--keep-processes', "let the agent's processes go on").conflicts('path'))
    .option('--path <PATH>', 'take only this, into a fresh sandbox; repeatable', repeated)
    .option('--template <NAME>', "the fresh sandbox's (default: its own)")
    .option('--output <PATH>', 'return this file too; repeatable', repeated)
    .addOption(jsonFlag())
    .action(grade);
}
