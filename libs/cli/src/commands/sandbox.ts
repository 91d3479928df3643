import {
  DEFAULT_QUEUE_MS,
  MAX_FORK_COUNT,
  MAX_QUEUE_MS,
  MIN_CHECKPOINT_INTERVAL_MS,
  sandbox as sandboxSchema,
} from '@offshoot/contracts';
import type { RequestOf, Sandbox } from '@offshoot/sdk';
import { InvalidArgumentError, Option, type Command } from 'commander';
import { openClient } from '../client';
import { EXIT_FAILURE } from '../exit-codes';
import {
  addSizeFlags,
  jsonFlag,
  lifetime,
  lifetimeMs,
  list as words,
  pairs,
  sizesOf,
  wholeNumber,
  type Lifetime,
  type Pairs,
  type SizeFlags,
} from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';
import { allOf } from '../pages';
import { unlessInterrupted } from '../signals';
import { addConfineFlags, confineCells, confinesOf, type ConfineFlags } from './confine';
import { historyOf, keepStepsFlag, stepNumber, type HistoryFlags } from './history';
import { templateFor } from './template';
import { volumeFlag, type Mounts } from './volume';

interface QueueFlag {
  /** In milliseconds. */
  queue?: number;
}

interface PolicyFlags extends QueueFlag, HistoryFlags {
  onLost?: Sandbox['onLost'];
  checkpointEvery?: Lifetime;
}

interface DurableFlags extends JsonFlag {
  durable?: boolean;
}

export interface ShapeFlags extends SizeFlags, QueueFlag, ConfineFlags {
  label?: Pairs;
  secret?: string[];
  volume?: Mounts;
}

interface LifetimeFlags extends JsonFlag {
  timeout?: Lifetime;
  onTimeout?: Sandbox['onTimeout'];
}

const labelFlag = (help: string) =>
  new Option('--label <NAME=VALUE>', `${help}; repeatable`).argParser(pairs());
const timeoutFlag = (otherwise: string) =>
  new Option(
    '--timeout <S>',
    `seconds until --on-timeout, or "none" (default: ${otherwise})`,
  ).argParser(lifetime);
const onTimeoutFlag = () =>
  new Option('--on-timeout <ACTION>', 'what the timeout does').choices(['pause', 'delete']);

const durableFlag = () =>
  new Option('--durable', 'wait until the snapshot would survive the loss of its node');

const queueFlag = (usualMs = DEFAULT_QUEUE_MS) =>
  new Option(
    '--queue <S>',
    `seconds to wait for room in a full cluster (default: ${usualMs / 1000})`,
  ).argParser((text) => 1000 * wholeNumber(0, MAX_QUEUE_MS / 1000)(text));

function checkpointInterval(text: string): Lifetime {
  const interval = lifetime(text);
  if (interval === 'none' || interval >= MIN_CHECKPOINT_INTERVAL_MS) return interval;
  throw new InvalidArgumentError(`It must be at least ${MIN_CHECKPOINT_INTERVAL_MS / 1000}.`);
}

const addPolicyFlags = (command: Command) =>
  command
    .addOption(
      new Option('--on-lost <ACTION>', 'what follows the death of its guest or node').choices([
        'keep',
        'recover',
      ]),
    )
    .option('--checkpoint-every <S>', 'seconds between checkpoints, or "none"', checkpointInterval);

const policiesOf = ({ onLost, checkpointEvery, queue, ...flags }: PolicyFlags) => ({
  history: historyOf(flags),
  onLost,
  checkpointEveryMs: lifetimeMs(checkpointEvery),
  queueMs: queue,
});

export const addShapeFlags = (command: Command, queueMs?: number) =>
  addConfineFlags(
    addSizeFlags(command).addOption(labelFlag('set a label')).addOption(queueFlag(queueMs)),
  )
    .addOption(volumeFlag())
    .option(
      '--secret <NAME>',
      "add a secret to its requests for that secret's hosts; repeatable",
      words,
    );

export const shapeOf = (flags: ShapeFlags) => ({
  ...sizesOf(flags),
  ...confinesOf(flags),
  labels: flags.label,
  queueMs: flags.queue,
  volumes: flags.volume,
  secrets: flags.secret,
});

const printSandbox = (flags: JsonFlag, sandbox: Sandbox) =>
  printResult(flags, sandbox, [sandbox.id]);

const labelText = ({ labels }: Sandbox) =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(',') || null;

async function create(
  text: string,
  flags: ShapeFlags & PolicyFlags & LifetimeFlags & { env?: Pairs; autoResume?: boolean },
) {
  const { env, onTimeout, autoResume } = flags;
  const timeoutMs = lifetimeMs(flags.timeout);
  const client = await openClient();
  const template = await templateFor(client, text, flags);
  const request = { template, ...shapeOf(flags), env, timeoutMs, onTimeout, autoResume };
  const made = await unlessInterrupted(
    (signal) => client.call('sandbox.create', { ...request, ...policiesOf(flags) }, { signal }),
    ({ id }, signal) => client.call('sandbox.delete', { id, discard: true }, { signal }),
  );
  printSandbox(flags, made);
}

async function list(
  flags: JsonFlag &
    Pick<RequestOf<'sandbox.list'>, 'state'> & { label?: Pairs; group?: string; quiet?: boolean },
) {
  const client = await openClient();
  const sandboxes = await allOf(
    (after) =>
      client.call('sandbox.list', {
        state: flags.state,
        labels: flags.label,
        groupId: flags.group,
        after,
      }),
    (page) => page.sandboxes,
  );
  const lines = flags.quiet
    ? sandboxes.map(({ id }) => id)
    : table([
        ['ID', 'STATE', 'TEMPLATE', 'NODE', 'CPUS', 'MIB', 'CREATED', 'LABELS'],
        ...sandboxes.map((s) => [
          ...[
            s.id,
            s.parked ? 'parked' : s.state,
            s.template,
            s.nodeId,
            s.vcpus,
            s.memoryMib,
            s.createdAt,
          ],
          labelText(s),
        ]),
      ]);
  printResult(flags, sandboxes, lines);
}

async function inspect(id: string, flags: JsonFlag) {
  const sandbox = await (await openClient()).call('sandbox.get', { id });
  const { stored, recovery } = sandbox;
  const shown = {
    ...sandbox,
    labels: labelText(sandbox),
    ...confineCells(sandbox),
    secrets: sandbox.secrets.join(',') || null,
    volumes:
      sandbox.volumes.map(({ name, path, mode }) => `${name}:${path}:${mode}`).join(' ') || null,
    headers: sandbox.headers && 'encrypted',
    history: sandbox.history && JSON.stringify(sandbox.history),
    group: sandbox.group && `${sandbox.group.id}, as member ${sandbox.group.index}`,
    ingress: JSON.stringify(sandbox.ingress),
    autoResume: String(sandbox.autoResume),
    parked: String(sandbox.parked),
    diskOnlyOnTimeout: String(sandbox.diskOnlyOnTimeout),
    diskOnly: String(sandbox.diskOnly),
    publicPorts: sandbox.publicPorts.join(',') || null,
    stored: stored && `${stored.snapshotId}, captured ${stored.capturedAt}`,
    recovery: recovery && `at ${recovery.at}, back to ${recovery.capturedAt}: ${recovery.cause}`,
  };
  printResult(flags, sandbox, table(Object.entries(shown)));
}

async function remove(ids: string[], flags: JsonFlag & { discard?: boolean }) {
  const client = await openClient();
  const deleted: Sandbox[] = [];
  for (const id of new Set(ids)) {
    try {
      deleted.push(await client.call('sandbox.delete', { id, discard: flags.discard }));
    } catch (error) {
      note(`${id}: ${(error as Error).message}`);
      process.exitCode = EXIT_FAILURE;
    }
  }
  printResult(flags, deleted, []);
}

async function fork(
  id: string,
  flags: LifetimeFlags &
    PolicyFlags &
    ConfineFlags & {
      count?: number;
      label?: Pairs;
      spread?: boolean;
      step?: number;
      stopProcesses?: boolean;
    },
) {
  const { count, label: labels, onTimeout, spread, step, stopProcesses } = flags;
  const timeoutMs = lifetimeMs(flags.timeout);
  const request = { id, count, labels, spread, step, onTimeout, timeoutMs, ...policiesOf(flags) };
  const client = await openClient();
  const { sandboxes } = await unlessInterrupted(
    (signal) =>
      client.call('sandbox.fork', { ...request, ...confinesOf(flags), stopProcesses }, { signal }),
    (made, signal) =>
      Promise.all(
        made.sandboxes.map(({ id }) => client.call('sandbox.delete', { id }, { signal })),
      ),
  );
  printResult(
    flags,
    sandboxes,
    sandboxes.map((child) => child.id),
  );
}

export function addSandboxCommands(program: Command): void {
  addPolicyFlags(addShapeFlags(program.command('create <TEMPLATE>')))
    .description('start a sandbox from a template or an image, and print its id')
    .option(
      '--env <NAME[=VALUE]>',
      'set a variable for all commands; repeatable',
      pairs(process.env),
    )
    .addOption(timeoutFlag('3600'))
    .addOption(onTimeoutFlag())
    .option('--auto-resume', 'let a command, a file or a visit to a port end a pause')
    .option('--history', 'end each exec with a step, to rewind to and fork from')
    .addOption(keepStepsFlag())
    .addOption(jsonFlag())
    .action(create);
  program
    .command('ls')
    .description('list sandboxes')
    .addOption(
      new Option('--state <STATE>', 'only those in this state').choices(
        sandboxSchema.shape.state.exclude(['deleted']).options,
      ),
    )
    .addOption(labelFlag('only those with this label'))
    .option('--group <ID>', 'only the members of this group')
    .addOption(new Option('-q, --quiet', 'print only ids').conflicts('json'))
    .addOption(jsonFlag())
    .action(list);
  program
    .command('inspect <ID>')
    .description('show a sandbox')
    .addOption(jsonFlag())
    .action(inspect);
  program
    .command('rm <ID...>')
    .description('delete sandboxes, and save what they wrote to their volumes')
    .option('--discard', 'leave their volumes as they were last saved')
    .addOption(jsonFlag())
    .action(remove);
}

export function addStateCommands(program: Command): void {
  program
    .command('pause <ID>')
    .description("save a sandbox's memory and disk, and stop it")
    .addOption(durableFlag())
    .option('--disk-only', 'keep only its files; it boots when it is resumed')
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags & { diskOnly?: boolean }) => {
      const request = { id, durable: flags.durable, diskOnly: flags.diskOnly };
      printResult(flags, await (await openClient()).call('sandbox.pause', request), []);
    });
  program
    .command('resume <ID>')
    .description('continue a paused sandbox')
    .option('--recover', 'accept a lost sandbox too, and take it back to its last snapshot')
    .option('--node <ID>', 'resume it on this node')
    .addOption(queueFlag())
    .addOption(timeoutFlag('as before'))
    .addOption(jsonFlag())
    .action(
      async (
        id: string,
        flags: LifetimeFlags & QueueFlag & { recover?: boolean; node?: string },
      ) => {
        const { recover, node: nodeId, queue: queueMs } = flags;
        const request = { id, recover, nodeId, queueMs, timeoutMs: lifetimeMs(flags.timeout) };
        printResult(flags, await (await openClient()).call('sandbox.resume', request), []);
      },
    );
  program
    .command('checkpoint <ID>')
    .description('save a state that the sandbox can be recovered to, and let it go on')
    .addOption(durableFlag())
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags) => {
      const request = { id, durable: flags.durable };
      printResult(flags, await (await openClient()).call('sandbox.checkpoint', request), []);
    });
  program
    .command('snapshot <ID>')
    .description('save a sandbox as a template, and print its id')
    .requiredOption('--name <N>', "the template's name")
    .addOption(durableFlag())
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags & { name: string }) => {
      const template = await (
        await openClient()
      ).call('sandbox.snapshot', { id, name: flags.name, durable: flags.durable });
      printResult(flags, template, [template.id]);
    });
  addConfineFlags(addPolicyFlags(program.command('fork <ID>')))
    .description('copy a sandbox with all its processes, and print the ids of the copies')
    .option('--count <N>', 'how many copies (default: 1)', wholeNumber(1, MAX_FORK_COUNT))
    .addOption(labelFlag('set a label'))
    .addOption(timeoutFlag("the parent's"))
    .addOption(onTimeoutFlag())
    .addOption(queueFlag())
    .option('--spread', 'spread the copies evenly over the nodes')
    .option('--step <N>', 'copy it as it was at this step', stepNumber)
    .option('--stop-processes', 'copy its files, and none of its processes')
    .option('--history', "give the copies a history (default: as the parent's)")
    .option('--no-history', 'give them none')
    .addOption(keepStepsFlag())
    .addOption(jsonFlag())
    .action(fork);
  program
    .command('timeout <ID>')
    .argument('<S>', 'seconds from now, or "none"', lifetime)
    .description("set a sandbox's timeout anew")
    .addOption(onTimeoutFlag())
    .addOption(jsonFlag())
    .action(async (id: string, timeout: Lifetime, flags: LifetimeFlags) => {
      const request = { id, timeoutMs: lifetimeMs(timeout), onTimeout: flags.onTimeout };
      printResult(flags, await (await openClient()).call('sandbox.timeout', request), []);
    });
}
