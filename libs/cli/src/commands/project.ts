import type { Quota, ResultOf } from '@offshoot/sdk';
import type { Command } from 'commander';
import { call, callAndPrint } from '../calls';
import { dollars, jsonFlag, projectFlag, wholeNumber, type ProjectFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

type Used = ResultOf<'quota.get'>['used'];

interface Limit {
  flag: string;
  help: string;
  parse: (text: string) => number | string;
  used?: keyof Used;
}

const count = wholeNumber(0, 2 ** 40);

const LIMITS: Record<keyof Quota, Limit> = {
  sandboxes: {
    flag: 'sandboxes',
    help: 'sandboxes, paused ones too',
    parse: count,
    used: 'sandboxes',
  },
  runningSandboxes: {
    flag: 'running',
    help: 'running sandboxes',
    parse: count,
    used: 'runningSandboxes',
  },
  vcpus: { flag: 'cpus', help: "running sandboxes' virtual CPUs", parse: count, used: 'vcpus' },
  memoryMib: {
    flag: 'memory',
    help: "running sandboxes' memory, in MiB",
    parse: count,
    used: 'memoryMib',
  },
  storageMib: { flag: 'storage', help: 'stored layers, in MiB', parse: count, used: 'storageMib' },
  requestsPerSecond: { flag: 'rate', help: 'requests a second', parse: wholeNumber(1, 1_000_000) },
  budgetUsd: { flag: 'budget', help: 'dollars a calendar month', parse: dollars, used: 'spentUsd' },
};
const limits = Object.entries(LIMITS) as [keyof Quota, Limit][];

type QuotaFlags = JsonFlag & Record<string, unknown>;

function addQuotaFlags(command: Command): Command {
  for (const [, { flag, help, parse }] of limits) {
    const orNone = (text: string) => (text === 'none' ? text : parse(text));
    command.option(`--${flag} <N>`, `the limit on ${help}, or "none"`, orNone);
  }
  return command.addOption(jsonFlag());
}

const quotaOf = (flags: QuotaFlags): Partial<Quota> =>
  Object.fromEntries(
    limits
      .filter(([, { flag }]) => flags[flag] !== undefined)
      .map(([field, { flag }]) => [field, flags[flag] === 'none' ? null : flags[flag]]),
  );

async function listProjects(flags: JsonFlag) {
  const { projects } = await call('project.list', {});
  const header = ['NAME', ...limits.map(([, { flag }]) => flag.toUpperCase()), 'CREATED'];
  const rows = projects.map(({ name, quota, createdAt }) => [
    name,
    ...limits.map(([field]) => quota[field]),
    createdAt,
  ]);
  printResult(flags, projects, table([header, ...rows]));
}

async function showQuota(flags: JsonFlag & ProjectFlag) {
  const result = await call('quota.get', { project: flags.project });
  const rows = limits.map(([field, { used }]) => [
    field,
    result.quota[field] ?? 'none',
    used ? result.used[used] : null,
  ]);
  printResult(flags, result, table([['QUOTA', 'LIMIT', 'USED'], ...rows]));
}

async function setQuota(flags: QuotaFlags & ProjectFlag) {
  const change = quotaOf(flags);
  if (Object.keys(change).length === 0)
    throw new Error('give a limit to set, such as --running 10');
  const request = { ...change, project: flags.project };
  await callAndPrint(flags, 'quota.set', request);
}

export function addProjectCommands(program: Command): void {
  const project = program.command('project').description('make and list projects');
  addQuotaFlags(project.command('create <NAME>').description('make a project')).action(
    async (name: string, flags: QuotaFlags) => {
      const made = await call('project.create', { name, quota: quotaOf(flags) });
      printResult(flags, made, [made.name]);
    },
  );
  project.command('ls').description('list projects').addOption(jsonFlag()).action(listProjects);

  const quota = program.command('quota').description("show and set a project's limits");
  quota
    .command('show', { isDefault: true })
    .description('show each limit, and how much of it is used')
    .addOption(projectFlag())
    .addOption(jsonFlag())
    .action(showQuota);
  addQuotaFlags(
    quota.command('set').description('change the limits that are given').addOption(projectFlag()),
  ).action(setQuota);
}
