import { MAX_KEPT_STEPS, USUAL_HISTORY, type Step } from '@offshoot/contracts';
import { Option, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import { jsonFlag, wholeNumber } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';

const SHOWN_LENGTH = 60;

export interface HistoryFlags {
  history?: boolean;
  keepSteps?: number;
}

export const stepNumber = wholeNumber(0, 1_000_000_000);

export const keepStepsFlag = () =>
  new Option(
    '--keep-steps <N>',
    `keep a history, and the states of this many steps (default: ${USUAL_HISTORY.keepSteps})`,
  ).argParser(wholeNumber(1, MAX_KEPT_STEPS));

export function historyOf({ history, keepSteps }: HistoryFlags) {
  if (keepSteps === undefined) return history;
  if (history === false) throw new Error('--keep-steps cannot go with --no-history');
  return { keepSteps };
}

function cellsOf({ number, parent, at, durability, command }: Step, head: number | null) {
  const text = command ? (command.script ?? command.argv?.join(' ') ?? '') : null;
  return [
    `${number}${number === head ? '*' : ''}`,
    parent,
    at,
    durability ?? 'none',
    command && (command.exitCode ?? command.outcome),
    text && text.length > SHOWN_LENGTH ? `${text.slice(0, SHOWN_LENGTH - 3)}...` : text,
  ];
}

interface ListFlags extends JsonFlag {
  export?: boolean;
  step?: number;
  all?: boolean;
}

async function exportLines(id: string, { step, all: allBranches }: ListFlags) {
  const offshoot = await openOffshoot();
  for await (const text of offshoot.history.export({ id, step, allBranches })) {
    // Each line is made harmless to a terminal, and parses to the same value.
    printResult({}, undefined, text.split('\n').slice(0, -1));
  }
}

async function history(id: string, flags: ListFlags) {
  if (flags.export) return exportLines(id, flags);
  if (flags.all) throw new Error('--all goes with --export; a list has every branch');
  const offshoot = await openOffshoot();
  if (flags.step !== undefined) {
    const step = await offshoot.history.get({ id, step: flags.step });
    const { command, ...rest } = step;
    const { argv, clipped, truncated, ...shown } = command ?? {};
    const words = argv && { argv: JSON.stringify(argv) };
    return printResult(flags, step, table(Object.entries({ ...rest, ...words, ...shown })));
  }
  const list = offshoot.history.list({ id });
  const [{ head }, steps] = [await list, await allOf(list)];
  const heading = ['STEP', 'PARENT', 'AT', 'STATE', 'EXIT', 'COMMAND'];
  printResult(flags, steps, table([heading, ...steps.map((step) => cellsOf(step, head))]));
}

export function addHistoryCommands(program: Command): void {
  program
    .command('history <ID>')
    .description("list a sandbox's steps; * marks the one that it goes on from")
    .option('--step <N>', 'show this step alone, or export the steps that lead to it', stepNumber)
    .addOption(new Option('--export', 'print the trajectory as JSON Lines').conflicts('json'))
    .addOption(new Option('--all', 'export every branch').conflicts('step'))
    .addOption(jsonFlag())
    .action(history);
  program
    .command('step <ID> [COMMAND_ID]')
    .description('make a step now, or of a detached command that has ended; prints its number')
    .addOption(jsonFlag())
    .action(async (id: string, commandId: string | undefined, flags: JsonFlag) => {
      const step = await call('history.record', { id, commandId });
      if (step.cause) note(`step ${step.number} has no state: ${step.cause}`);
      printResult(flags, step, [String(step.number)]);
    });
  program
    .command('rewind <ID>')
    .description('take a sandbox back to a step; the later steps stay, as a branch')
    .requiredOption('--step <N>', '0 is its creation, and N follows the Nth exec', stepNumber)
    .addOption(jsonFlag())
    .action(async (id: string, flags: JsonFlag & { step: number }) => {
      const request = { id, step: flags.step };
      await callAndPrint(flags, 'sandbox.rewind', request);
    });
}
