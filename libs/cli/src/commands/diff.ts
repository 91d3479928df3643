import type { FileChange } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { allOf, openOffshoot } from '../calls';
import { jsonFlag, repeated } from '../flags';
import { printable, printResult, type JsonFlag } from '../output';
import { stepNumber } from './history';

interface DiffFlags extends JsonFlag {
  from: number;
  to: number;
  path?: string;
  exclude?: string[];
  patch?: boolean;
}

const LETTERS = { added: 'A', removed: 'D', modified: 'M' };

function lineOf({ change, path, before, after }: FileChange): string {
  const isFolder = (after ?? before)?.type === 'directory' && path !== '/';
  return `${LETTERS[change]} ${path}${isFolder ? '/' : ''}`;
}

async function diff(id: string, { json, patch, ...comparison }: DiffFlags) {
  const { history } = (await openOffshoot()).sandbox.attach(id);
  if (patch) {
    const text = await history.patch(comparison);
    // Git needs it as it is, and a terminal must not act on what a guest wrote.
    return void process.stdout.write(
      process.stdout.isTTY ? text.replace(/[^\t\n]+/g, printable) : text,
    );
  }
  const changes = await allOf(history.diff(comparison));
  printResult({ json }, changes, changes.map(lineOf));
}

export function addDiffCommand(program: Command): void {
  program
    .command('diff <ID>')
    .description('list the files that differ between two steps')
    .requiredOption('--from <A>', 'the first step', stepNumber)
    .requiredOption('--to <B>', 'the second step, of any branch', stepNumber)
    .option('--path <DIR>', "look only here; a patch's paths start from it (default: /)")
    .option('--exclude <PATTERN>', 'leave these out, as in .dockerignore; repeatable', repeated)
    .addOption(new Option('--patch', 'print a patch for `git apply`').conflicts('json'))
    .addOption(jsonFlag())
    .action(diff);
}
