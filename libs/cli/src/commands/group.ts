import { DEFAULT_GROUP_QUEUE_MS, MAX_GROUP_SIZE, MAX_SEED } from '@offshoot/contracts';
import type { MemberResult } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import { openClient } from '../client';
import { describeExit, EXIT_FAILURE, EXIT_PLATFORM } from '../exit-codes';
import {
  dollars,
  jsonFlag,
  lifetime,
  lifetimeMs,
  pairs,
  seconds,
  wholeNumber,
  type Lifetime,
  type Pairs,
} from '../flags';
import { printable, printResult, table, type JsonFlag } from '../output';
import { unlessInterrupted } from '../signals';
import { addPlaceFlags, wholeCommand, type PlaceFlags } from './exec';
import { historyOf, keepStepsFlag, stepNumber, type HistoryFlags } from './history';
import { addShapeFlags, shapeOf, type ShapeFlags } from './sandbox-flags';
import { templateFor } from './template';

interface TermFlags extends JsonFlag {
  timeout?: Lifetime;
  budget?: string;
}

interface CreateFlags extends TermFlags, ShapeFlags, HistoryFlags {
  count: number;
  from?: string;
  step?: number;
  env?: Pairs;
  seed?: number;
  replace?: boolean;
}

const addTermFlags = (command: Command) =>
  command
    .option('--timeout <S>', 'seconds from now until it is deleted, or "none"', lifetime)
    .option('--budget <USD>', 'park its members once they have cost this, or "none"', (text) =>
      text === 'none' ? text : dollars(text),
    )
    .addOption(jsonFlag());

const termsOf = ({ timeout, budget }: TermFlags) => ({
  timeoutMs: lifetimeMs(timeout),
  budgetUsd: budget === 'none' ? null : budget,
});

async function create(text: string | undefined, flags: CreateFlags) {
  const { count, from, step, env, seed, replace } = flags;
  if ((text === undefined) === (from === undefined)) throw new Error('give a template, or --from');
  const client = await openClient();
  const template = text && (await templateFor(client, text, flags));
  const request = {
    count,
    template,
    from,
    step,
    env,
    seed,
    replace,
    history: historyOf(flags),
    ...shapeOf(flags),
    ...termsOf(flags),
  };
  const group = await unlessInterrupted(
    (signal) => client.call('group.create', request, { signal }),
    ({ id }, signal) => client.call('group.delete', { id }, { signal }),
  );
  printResult(flags, group, [group.id]);
}

async function list(flags: JsonFlag) {
  const groups = await allOf((await openOffshoot()).group.list());
  const rows = groups.map((g) => [g.id, g.state, g.count, g.template, g.deadline, g.budgetUsd]);
  const heading = ['ID', 'STATE', 'COUNT', 'TEMPLATE', 'DEADLINE', 'BUDGET'];
  printResult(flags, groups, table([heading, ...rows]));
}

async function inspect(id: string, flags: JsonFlag & { quiet?: boolean }) {
  const group = await call('group.get', { id });
  const { members, labels, replace, ...rest } = group;
  if (flags.quiet)
    return printResult(
      flags,
      group,
      members.map((member) => member.id),
    );
  const rows = members.map((m) => [
    m.index,
    m.id,
    m.parked ? 'parked' : m.state,
    m.nodeId,
    m.seed,
    m.replaced,
  ]);
  printResult(flags, group, [
    ...table(Object.entries({ ...rest, replace: String(replace), labels: JSON.stringify(labels) })),
    '',
    ...table([['INDEX', 'ID', 'STATE', 'NODE', 'SEED', 'REPLACED'], ...rows]),
  ]);
}

/** How a member's command ended, in words if that was badly, and the code that it asks of this program. */
function endOf({ result, error }: MemberResult): { code: number; message?: string | null } {
  if (!result) return { code: EXIT_PLATFORM, message: error?.message };
  const { outcome, cause } = result;
  if (outcome === 'sandbox_lost') return { code: EXIT_PLATFORM, message: `it was lost: ${cause}` };
  const { code, message = `it exited with ${code}` } = describeExit({ ...result, outcome });
  return code === 0 ? { code } : { code: EXIT_FAILURE, message };
}

function show(member: MemberResult, message?: string | null): void {
  const { index, result, replaced } = member;
  const tagged = (text = '') =>
    (text.match(/[^\n]*\n|[^\n]+/g) ?? [])
      .map((line) => `[${index}] ${line.replace(/\r?\n$/, '').replace(/[^\t]+/g, printable)}\n`)
      .join('');
  process.stdout.write(tagged(result?.stdout));
  const notes = [
    message,
    result?.truncated && 'its output was cut',
    replaced > 0 && 'it has been replaced',
  ];
  process.stderr.write(tagged(result?.stderr) + tagged(notes.filter(Boolean).join('; ')));
}

async function exec(
  id: string,
  words: string[],
  flags: PlaceFlags & JsonFlag & { timeout?: number; step?: boolean },
) {
  const { json, timeout: timeoutMs, step, ...place } = flags;
  const { argv } = wholeCommand(words);
  const group = await (await openOffshoot()).group.attach(id);
  let worst = 0;
  for await (const member of group.exec(argv, { ...place, timeoutMs, skipStep: !step })) {
    const { code, message } = endOf(member);
    worst = Math.max(worst, code);
    if (json) printResult({}, undefined, [JSON.stringify(member)]);
    else show(member, message);
  }
  process.exitCode = worst;
}

export function addGroupCommands(program: Command): void {
  const group = program.command('group').description('start and use rollout groups');
  addTermFlags(addShapeFlags(group.command('create [TEMPLATE]'), DEFAULT_GROUP_QUEUE_MS))
    .description("start sandboxes from one state, all or none, and print the group's id")
    .requiredOption('--count <N>', 'how many members', wholeNumber(1, MAX_GROUP_SIZE))
    .option('--from <ID>', 'copy this sandbox, in place of a template')
    .option('--step <N>', 'copy it as it was at this step', stepNumber)
    .option(
      '--env <NAME[=VALUE]>',
      'set a variable for all commands; repeatable',
      pairs(process.env),
    )
    .option('--seed <N>', "what the members' seeds follow from", wholeNumber(0, MAX_SEED))
    .option('--replace', 'start a lost member anew even after its first command')
    .option('--history', 'give each member a history')
    .option('--no-history', "give them none, although --from's sandbox has one")
    .addOption(keepStepsFlag())
    .action(create);
  group.command('ls').description('list groups').addOption(jsonFlag()).action(list);
  group
    .command('inspect <ID>')
    .description('show a group and its members')
    .addOption(new Option('-q, --quiet', "print only the members' ids").conflicts('json'))
    .addOption(jsonFlag())
    .action(inspect);
  addPlaceFlags(group.command('exec <ID> <CMD...>'))
    .usage('ID [options] -- CMD...')
    .description('run a command on every member, and print each result as it comes')
    .option('--timeout <S>', 'kill it after this much running time', seconds)
    .option('--no-step', 'make no step, although the members keep history')
    .option('--json', 'print a line of JSON for each member')
    .action(exec);
  addTermFlags(group.command('update <ID>'))
    .description("set a group's timeout or budget anew")
    .action(async (id: string, flags: TermFlags) => {
      const request = { id, ...termsOf(flags) };
      await callAndPrint(flags, 'group.update', request);
    });
  group
    .command('rm <ID>')
    .description('delete a group and all its members')
    .addOption(jsonFlag())
    .action((id: string, flags: JsonFlag) => callAndPrint(flags, 'group.delete', { id }));
}
