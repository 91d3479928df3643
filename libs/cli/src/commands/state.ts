import { MAX_FORK_COUNT } from '@offshoot/contracts';
import { Option, type Command } from 'commander';
import { callAndPrint } from '../calls';
import { openClient } from '../client';
import { jsonFlag, lifetime, lifetimeMs, wholeNumber, type Lifetime, type Pairs } from '../flags';
import { printResult, type JsonFlag } from '../output';
import { unlessInterrupted } from '../signals';
import { addConfineFlags, confinesOf, type ConfineFlags } from './confine';
import { keepStepsFlag, stepNumber } from './history';
import {
  addPolicyFlags,
  labelFlag,
  onTimeoutFlag,
  policiesOf,
  queueFlag,
  timeoutFlag,
  type LifetimeFlags,
  type PolicyFlags,
  type QueueFlag,
} from './sandbox-flags';

interface DurableFlags extends JsonFlag {
  durable?: boolean;
}

const durableFlag = () =>
  new Option('--durable', 'wait until the snapshot would survive the loss of its node');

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

export function addStateCommands(program: Command): void {
  program
    .command('pause <ID>')
    .description("save a sandbox's memory and disk, and stop it")
    .addOption(durableFlag())
    .option('--disk-only', 'keep only its files; it boots when it is resumed')
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags & { diskOnly?: boolean }) => {
      const request = { id, durable: flags.durable, diskOnly: flags.diskOnly };
      await callAndPrint(flags, 'sandbox.pause', request);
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
        await callAndPrint(flags, 'sandbox.resume', request);
      },
    );
  program
    .command('checkpoint <ID>')
    .description('save a state that the sandbox can be recovered to, and let it go on')
    .addOption(durableFlag())
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags) => {
      const request = { id, durable: flags.durable };
      await callAndPrint(flags, 'sandbox.checkpoint', request);
    });
  program
    .command('snapshot <ID>')
    .description('save a sandbox as a template, and print its id')
    .requiredOption('--name <N>', "the template's name")
    .addOption(durableFlag())
    .addOption(jsonFlag())
    .action(async (id: string, flags: DurableFlags & { name: string }) => {
      const request = { id, name: flags.name, durable: flags.durable };
      await callAndPrint(flags, 'sandbox.snapshot', request, (template) => [template.id]);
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
      await callAndPrint(flags, 'sandbox.timeout', request);
    });
}
