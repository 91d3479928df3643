import { shellWord } from '@offshoot/assets';
import type { NodeStatus } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { targetHome } from '../client';
import { jsonFlag, list, wholeNumber } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';
import { Home } from '../stack/home';
import { isAlive } from '../stack/process-identity';
import { isRunning, isServing, readRun } from '../stack/run-record';
import {
  clientVariables,
  MAX_NODES,
  MAX_REPLICAS,
  readSettings,
  type Wanted,
} from '../stack/settings';
import { wantedStore } from '../stack/store-choice';
import { addClusterCommands } from './cluster';

const control = () => import('../stack/control');

export const describeNode = ({ id, vmm, frontEnd, reason }: NodeStatus) =>
  `${id} runs ${vmm.name} ${vmm.version} with ${vmm.accelerator} and ${frontEnd} (${reason})`;

function failOn(problems: string[]): void {
  if (problems.length === 0) return;
  problems.forEach(note);
  throw new Error('the stack is down, but did not stop cleanly');
}

/** A flag's port, or else a variable's. 0 means any. */
function portOf(flag: number | undefined, name: string): number | undefined {
  const variable = process.env[name]?.trim() || '0';
  if (flag === undefined && !(/^\d+$/.test(variable) && Number(variable) <= 65_535)) {
    throw new Error(`${name} must be a whole number from 0 to 65535`);
  }
  return (flag ?? Number(variable)) || undefined;
}

export async function up(flags: Wanted & JsonFlag & { detach?: boolean }): Promise<void> {
  const { nodes, replicas, detach = false } = flags;
  const port = portOf(flags.port, 'OFFSHOOT_PORT');
  const proxyPort = portOf(flags.proxyPort, 'OFFSHOOT_PROXY_PORT');
  const problems = await (
    await control()
  ).up(
    new Home(),
    { nodes, replicas, port, proxyPort, detach, store: wantedStore(process.env) },
    {
      report: note,
      ready(summary, wasUp) {
        summary.nodes.map(describeNode).forEach(note);
        if (summary.nodes.some(({ vmm }) => vmm.accelerator !== 'kvm')) {
          note('emulation is for development: it is slow, and no security boundary');
        }
        const offline = summary.nodes.find((node) => node.offline)?.offline;
        if (offline) note(`sandboxes have no network: ${offline}`);
        const stop = detach || wasUp ? '`offshoot down`' : 'Ctrl-C';
        note(`the stack is ${wasUp ? 'already ' : ''}up at ${summary.url}; ${stop} stops it`);
        printResult(flags, summary, []);
      },
    },
  );
  failOn(problems);
}

/** Starts the home's stack, unless it is up or `OFFSHOOT_URL` names another. */
export async function upIfNeeded(): Promise<void> {
  const home = targetHome();
  if (home && !isServing(readRun(home))) await up({ detach: true });
}

async function down(flags: JsonFlag): Promise<void> {
  const result = await (await control()).down(new Home(), note);
  printResult(flags, result, []);
  failOn(result.problems);
  note(result.wasUp ? 'the stack is down' : 'no stack is up');
}

function status(flags: JsonFlag): void {
  const home = new Home();
  const run = readRun(home);
  const supervised = run !== null && isAlive(run.supervisor);
  const processes = [
    ...(supervised
      ? [{ name: 'supervisor', state: run.phase, pid: run.supervisor.pid, url: null }]
      : []),
    ...(run?.processes ?? [])
      .filter((record) => supervised || isRunning(record))
      .map(({ name, state, identity, url }) => ({ name, state, pid: identity?.pid ?? null, url })),
  ];
  const rows = processes.map(({ name, state, pid, url }) => [name, state, pid, url]);
  printResult(
    flags,
    processes,
    rows.length ? table([['NAME', 'STATE', 'PID', 'URL'], ...rows]) : [],
  );
  if (processes.length === 0) note(`no stack is up in ${home.dir}`);
  else if (!supervised) note('the supervisor is gone: `offshoot up` or `down` tidies up after it');
}

function env(flags: JsonFlag): void {
  const home = new Home();
  const settings = readSettings(home);
  if (!settings) throw new Error(`there is no stack in ${home.dir}: run \`offshoot up --detach\``);
  if (!isServing(readRun(home))) note('the stack is not up; these settings work once it is');
  const variables = clientVariables(settings);
  const lines = Object.entries(variables).map(
    ([name, value]) => `export ${name}=${shellWord(value)}`,
  );
  printResult(flags, variables, lines);
}

export function addStackCommands(program: Command): void {
  program
    .command('up')
    .description('start the local stack, and supervise it')
    .option('-d, --detach', 'return once it is usable, and leave it running')
    .option('--nodes <N>', 'how many nodes (default: as before, or 1)', wholeNumber(1, MAX_NODES))
    .option(
      '--replicas <N>',
      'how many of each other service (default: as before, or 1)',
      wholeNumber(1, MAX_REPLICAS),
    )
    .addOption(
      new Option('--port <P>', "the gateway's port (default: as before, or a free one)").argParser(
        wholeNumber(1, 65_535),
      ),
    )
    .option(
      '--proxy-port <P>',
      "where guests' ports are served (default: as before, or a free one)",
      wholeNumber(1, 65_535),
    )
    .addOption(jsonFlag())
    .action(up);
  program
    .command('down')
    .description('stop the local stack, and keep its sandboxes, paused')
    .addOption(jsonFlag())
    .action(down);
  program
    .command('status')
    .description("list the local stack's processes")
    .addOption(jsonFlag())
    .action(status);
  program
    .command('env')
    .description('print the settings of a client, as shell exports')
    .addOption(jsonFlag())
    .action(env);
  program
    .command('doctor')
    .description('explain what this machine can do, and what to do about what it cannot')
    .addOption(jsonFlag())
    .action(async (flags: JsonFlag) => (await import('../doctor')).doctor(flags));
  program
    .command('setup')
    .description("install the system packages, and fetch the guests' kernel and base image")
    .option('--template <NAME>', 'also assemble a built-in template; repeatable', list)
    .option(
      '--firecracker',
      'download Firecracker even if this CPU cannot run it, or that failed lately',
    )
    .action(async (flags: { template?: string[]; firecracker?: boolean }) => {
      const templates = (flags.template ?? []).flatMap((name) => ['--template', name]);
      (await import('../stack/set-up')).setUp([
        ...templates,
        ...(flags.firecracker ? ['--firecracker'] : []),
      ]);
    });
  addClusterCommands(program);
  program
    .command('supervise <wanted>', { hidden: true })
    .action(async (wanted: string) =>
      (await control()).superviseDetached(new Home(), JSON.parse(wanted) as Wanted),
    );
}
