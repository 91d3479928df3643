import { DEFAULT_QUEUE_MS, MAX_QUEUE_MS, MIN_CHECKPOINT_INTERVAL_MS } from '@offshoot/contracts';
import type { Sandbox } from '@offshoot/sdk';
import { InvalidArgumentError, Option, type Command } from 'commander';
import {
  addSizeFlags,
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
import type { JsonFlag } from '../output';
import { addConfineFlags, confinesOf, type ConfineFlags } from './confine';
import { historyOf, type HistoryFlags } from './history';
import { volumeFlag, type Mounts } from './volume';

export interface QueueFlag {
  /** In milliseconds. */
  queue?: number;
}

export interface PolicyFlags extends QueueFlag, HistoryFlags {
  onLost?: Sandbox['onLost'];
  checkpointEvery?: Lifetime;
}

export interface ShapeFlags extends SizeFlags, QueueFlag, ConfineFlags {
  label?: Pairs;
  secret?: string[];
  volume?: Mounts;
}

export interface LifetimeFlags extends JsonFlag {
  timeout?: Lifetime;
  onTimeout?: Sandbox['onTimeout'];
}

export const labelFlag = (help: string) =>
  new Option('--label <NAME=VALUE>', `${help}; repeatable`).argParser(pairs());

export const timeoutFlag = (otherwise: string) =>
  new Option(
    '--timeout <S>',
    `seconds until --on-timeout, or "none" (default: ${otherwise})`,
  ).argParser(lifetime);

export const onTimeoutFlag = () =>
  new Option('--on-timeout <ACTION>', 'what the timeout does').choices(['pause', 'delete']);

export const queueFlag = (usualMs = DEFAULT_QUEUE_MS) =>
  new Option(
    '--queue <S>',
    `seconds to wait for room in a full cluster (default: ${usualMs / 1000})`,
  ).argParser((text) => 1000 * wholeNumber(0, MAX_QUEUE_MS / 1000)(text));

function checkpointInterval(text: string): Lifetime {
  const interval = lifetime(text);
  if (interval === 'none' || interval >= MIN_CHECKPOINT_INTERVAL_MS) return interval;
  throw new InvalidArgumentError(`It must be at least ${MIN_CHECKPOINT_INTERVAL_MS / 1000}.`);
}

export const addPolicyFlags = (command: Command) =>
  command
    .addOption(
      new Option('--on-lost <ACTION>', 'what follows the death of its guest or node').choices([
        'keep',
        'recover',
      ]),
    )
    .option('--checkpoint-every <S>', 'seconds between checkpoints, or "none"', checkpointInterval);

export const policiesOf = ({ onLost, checkpointEvery, queue, ...flags }: PolicyFlags) => ({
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
