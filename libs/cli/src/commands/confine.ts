import type { RequestOf, Sandbox } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { call, callAndPrint } from '../calls';
import { jsonFlag, lifetime, lifetimeMs, list, wholeNumber, type Lifetime } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

type Limit = number | 'none';

export interface ConfineFlags {
  network?: Sandbox['network']['mode'];
  allow?: string[];
  deny?: string[];
  cpuLimit?: Limit;
  diskRate?: Limit;
  diskIops?: Limit;
  networkRate?: Limit;
  idle?: Lifetime;
}

const limit = (min: number, max: number) => (text: string) =>
  text === 'none' ? text : wholeNumber(min, max)(text);

export const addConfineFlags = (command: Command) =>
  command
    .addOption(
      new Option(
        '--network <MODE>',
        'what it may reach (default: allowlist with --allow, else internet)',
      ).choices(['internet', 'allowlist', 'off']),
    )
    .option('--allow <HOST>', 'allow a name, *.DOMAIN, an address or a range; repeatable', list)
    .option('--deny <RANGE>', 'deny an address or a range; repeatable', list)
    .option('--cpu-limit <PERCENT>', 'of one processor, or "none"', limit(10, 3200))
    .option('--disk-rate <MIB>', 'MiB a second for each drive, or "none"', limit(1, 100_000))
    .option(
      '--disk-iops <N>',
      'operations a second for each drive, or "none"',
      limit(10, 10_000_000),
    )
    .option('--network-rate <MIB>', 'MiB a second in each direction, or "none"', limit(1, 4000))
    .option('--idle <S>', 'park it after this many idle seconds, or "none"', lifetime);

export function confinesOf(flags: ConfineFlags): Omit<RequestOf<'sandbox.update'>, 'id'> {
  const ifAny = <Fields extends object>(fields: Fields) =>
    Object.values(fields).some((value) => value !== undefined) ? fields : undefined;
  const value = (given?: Limit) => (given === 'none' ? null : given);
  return {
    idleMs: lifetimeMs(flags.idle),
    network: ifAny({ mode: flags.network, allow: flags.allow, deny: flags.deny }),
    limits: ifAny({
      cpuPercent: value(flags.cpuLimit),
      networkMibPerSecond: value(flags.networkRate),
      diskMibPerSecond: value(flags.diskRate),
      diskIops: value(flags.diskIops),
    }),
  };
}

/** As `inspect` shows them. */
export const confineCells = ({ network: { mode, allow, deny }, limits }: Sandbox) => ({
  network: [mode, ...allow.map((each) => `+${each}`), ...deny.map((each) => `-${each}`)].join(' '),
  limits:
    Object.entries(limits)
      .flatMap(([name, value]) => (value === null ? [] : `${name}=${value}`))
      .join(',') || null,
});

async function update(id: string, flags: ConfineFlags & JsonFlag) {
  const change = confinesOf(flags);
  if (Object.values(change).every((each) => each === undefined))
    throw new Error('give something to change, such as --network off');
  await callAndPrint(flags, 'sandbox.update', { id, ...change });
}

async function metrics(id: string, flags: JsonFlag & { from?: string }) {
  const { samples } = await call('sandbox.metrics', { id, from: flags.from });
  const mib = (bytes: number | null) => (bytes === null ? null : (bytes / 2 ** 20).toFixed(1));
  const rows = samples.map((each) => [
    each.at,
    each.cpuPercent,
    ...[each.memoryUsedBytes, each.hostMemoryBytes, each.diskUsedBytes].map(mib),
    ...[
      each.diskReadBytes,
      each.diskWrittenBytes,
      each.networkReceivedBytes,
      each.networkSentBytes,
    ].map(mib),
  ]);
  const header = [
    'AT',
    'CPU %',
    'MEMORY MIB',
    'HOST MIB',
    'DISK MIB',
    'READ',
    'WRITTEN',
    'RECEIVED',
    'SENT',
  ];
  printResult(flags, samples, table([header, ...rows]));
}

export function addConfineCommands(program: Command): void {
  addConfineFlags(program.command('update <ID>'))
    .description(
      "replace a sandbox's network policy, or change its limits or idle time, as it runs",
    )
    .addOption(jsonFlag())
    .action(update);
  program
    .command('metrics <ID>')
    .description("show a sandbox's use of CPU, memory, disk and network over time")
    .option('--from <TIME>', 'such as 2026-03-01T12:00:00Z')
    .addOption(jsonFlag())
    .action(metrics);
}
