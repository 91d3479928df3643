import { sandbox as sandboxSchema } from '@offshoot/contracts';
import type { RequestOf, Sandbox } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { allOf, call, openOffshoot } from '../calls';
import { openClient } from '../client';
import { EXIT_FAILURE } from '../exit-codes';
import { jsonFlag, lifetimeMs, pairs, type Pairs } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';
import { unlessInterrupted } from '../signals';
import { confineCells } from './confine';
import { keepStepsFlag } from './history';
import {
  addPolicyFlags,
  addShapeFlags,
  labelFlag,
  onTimeoutFlag,
  policiesOf,
  shapeOf,
  timeoutFlag,
  type LifetimeFlags,
  type PolicyFlags,
  type ShapeFlags,
} from './sandbox-flags';
import { templateFor } from './template';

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
  printResult(flags, made, [made.id]);
}

async function list(
  flags: JsonFlag &
    Pick<RequestOf<'sandbox.list'>, 'state'> & { label?: Pairs; group?: string; quiet?: boolean },
) {
  const { state, label: labels, group: groupId } = flags;
  const sandboxes = await allOf((await openOffshoot()).sandbox.list({ state, labels, groupId }));
  const lines = flags.quiet
    ? sandboxes.map(({ id }) => id)
    : table([
        ['ID', 'STATE', 'TEMPLATE', 'NODE', 'CPUS', 'MIB', 'CREATED', 'LABELS'],
        ...sandboxes.map((s) => [
          s.id,
          s.parked ? 'parked' : s.state,
          s.template,
          s.nodeId,
          s.vcpus,
          s.memoryMib,
          s.createdAt,
          labelText(s),
        ]),
      ]);
  printResult(flags, sandboxes, lines);
}

async function inspect(id: string, flags: JsonFlag) {
  const sandbox = await call('sandbox.get', { id });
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
    throwaway: String(sandbox.throwaway),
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
