import { LABEL_GROUP, USAGE_GROUPS } from '@offshoot/contracts';
import type { Client, RequestOf, ResultOf, UsageAmounts } from '@offshoot/sdk';
import { InvalidArgumentError, Option, type Command } from 'commander';
import { call, callAndPrint } from '../calls';
import { openClient } from '../client';
import {
  dollars,
  jsonFlag,
  list,
  pairs,
  projectFlag,
  type Pairs,
  type ProjectFlag,
} from '../flags';
import { csv, printResult, table, type JsonFlag } from '../output';

interface UsageFlags extends JsonFlag, ProjectFlag {
  allProjects?: boolean;
  sandbox?: string;
  group?: string;
  template?: string;
  label?: Pairs;
  from?: string;
  to?: string;
  by?: string[];
  csv?: boolean;
}

interface RateFlags extends JsonFlag {
  cpu?: string;
  memory?: string;
  storage?: string;
  size?: RequestOf<'rate.set'>['sizes'];
}

const AMOUNTS: (keyof UsageAmounts)[] = [
  'sandboxes',
  'runningSeconds',
  'storageGibHours',
  'computeUsd',
  'storageUsd',
  'costUsd',
];
const cellsOf = (amounts: UsageAmounts) => AMOUNTS.map((name) => amounts[name]);

/** Every page, as of the moment of the first. */
async function wholeReport(client: Client, request: RequestOf<'usage.report'>) {
  const { next, ...report }: ResultOf<'usage.report'> = await client.call('usage.report', request);
  for (let after = next; after !== null;) {
    const page = await client.call('usage.report', { ...request, to: report.to, after });
    report.rows.push(...page.rows);
    after = page.next;
  }
  return report;
}

async function usage(flags: UsageFlags) {
  const {
    project,
    allProjects,
    sandbox: sandboxId,
    group: groupId,
    template,
    from,
    to,
    by,
  } = flags;
  const selection = {
    project,
    allProjects,
    sandboxId,
    groupId,
    template,
    labels: flags.label,
    from,
    to,
  };
  const client = await openClient();
  if (!by) {
    const total = await client.call('usage.get', selection);
    if (flags.csv) return void process.stdout.write(csv([AMOUNTS, cellsOf(total)]));
    return printResult(flags, total, table(AMOUNTS.map((name) => [name, total[name]])));
  }
  const report = await wholeReport(client, { ...selection, by });
  const header = [...by, ...AMOUNTS];
  const rows = report.rows.map((row) => [...row.group, ...cellsOf(row)]);
  if (flags.csv) return void process.stdout.write(csv([header, ...rows]));
  const total = [...by.map((_, at) => (at === 0 ? 'total' : '')), ...cellsOf(report.total)];
  printResult(flags, report, table([header, ...rows, total]));
}

function sizes(text: string, earlier: NonNullable<RateFlags['size']> = []) {
  if (text === 'none') return [];
  const [, vcpus, memoryMib, price] = /^(\d+)x(\d+)=(.*)$/i.exec(text) ?? [];
  if (price === undefined)
    throw new InvalidArgumentError('It must be like 2x4096=0.03, or "none".');
  return [
    ...earlier,
    { vcpus: Number(vcpus), memoryMib: Number(memoryMib), hourUsd: dollars(price) },
  ];
}

async function listRates(flags: JsonFlag) {
  const { cards } = await call('rate.list', {});
  const rows = cards.map((card) => [
    card.from,
    card.vcpuHourUsd,
    card.memoryGibHourUsd,
    card.storageGibMonthUsd,
    card.sizes.map((of) => `${of.vcpus}x${of.memoryMib}=${of.hourUsd}`).join(' ') || null,
  ]);
  const header = ['FROM', 'CPU HOUR', 'MEMORY GIB HOUR', 'STORAGE GIB MONTH', 'SIZES'];
  printResult(flags, cards, table([header, ...rows]));
}

async function setRates({ cpu, memory, storage, size, ...flags }: RateFlags) {
  if ((cpu ?? memory ?? storage ?? size) === undefined) {
    throw new Error('give a price to set, such as --cpu 0.01');
  }
  const card = {
    vcpuHourUsd: cpu,
    memoryGibHourUsd: memory,
    storageGibMonthUsd: storage,
    sizes: size,
  };
  await callAndPrint(flags, 'rate.set', card);
}

export function addUsageCommands(program: Command): void {
  program
    .command('usage')
    .description('show what was used, and what it cost')
    .addOption(projectFlag())
    .option('--all-projects', 'of every project')
    .option('--sandbox <ID>', 'only this sandbox')
    .option('--group <ID>', 'only the members of this group')
    .option('--template <NAME>', 'only sandboxes of this template')
    .option('--label <NAME=VALUE>', 'only sandboxes with this label; repeatable', pairs())
    .option('--from <TIME>', 'a date in UTC, or a time such as 2026-03-01T12:00:00Z')
    .option('--to <TIME>', 'up to this, which is not included')
    .option(
      '--by <GROUP>',
      `a row for each ${USAGE_GROUPS.join(', ')} or ${LABEL_GROUP}NAME; up to four`,
      list,
    )
    .addOption(new Option('--csv', 'print the result as CSV').conflicts('json'))
    .addOption(jsonFlag())
    .action(usage);

  const rate = program.command('rate').description('show and set prices');
  rate
    .command('ls')
    .description('list the rate cards, in dollars; the last is in force')
    .addOption(jsonFlag())
    .action(listRates);
  rate
    .command('set')
    .description('change the prices that are given, from now on')
    .option('--cpu <USD>', 'for a virtual CPU for an hour', dollars)
    .option('--memory <USD>', 'for a GiB of memory for an hour', dollars)
    .option('--storage <USD>', 'for a stored GiB for 730 hours', dollars)
    .option(
      '--size <CPUSxMIB=USD>',
      'an hour of one size; repeatable, and replaces the list',
      sizes,
    )
    .addOption(jsonFlag())
    .action(setRates);
}
