import type { Client } from '@offshoot/sdk';
import type { Command } from 'commander';
import { allOf } from '../pages';
import { pathOf } from './examples';

const ids = (items: { id: string }[]) => items.map(({ id }) => id);
const names = (items: { name: string }[]) => items.map(({ name }) => name);

/** All that a word of each kind may be. */
export const LISTS = {
  sandbox: (client) =>
    allOf(
      (after) => client.call('sandbox.list', { after }),
      (it) => ids(it.sandboxes),
    ),
  group: (client) =>
    allOf(
      (after) => client.call('group.list', { after }),
      (it) => ids(it.groups),
    ),
  job: (client) =>
    allOf(
      (after) => client.call('job.list', { after }),
      (it) => ids(it.jobs),
    ),
  artifact: (client) =>
    allOf(
      (after) => client.call('artifact.list', { after }),
      (it) => ids(it.artifacts),
    ),
  key: (client) =>
    allOf(
      (after) => client.call('key.list', { after }),
      (it) => ids(it.keys),
    ),
  template: (client) =>
    allOf(
      (after) => client.call('template.list', { after }),
      (it) => names(it.templates),
    ),
  volume: (client) =>
    allOf(
      (after) => client.call('volume.list', { after }),
      (it) => names(it.volumes),
    ),
  node: async (client) => ids((await client.call('node.list', {})).nodes),
} satisfies Record<string, (client: Client) => Promise<string[]>>;

export type Kind = keyof typeof LISTS;

/** What a command's argument names, if that is something that exists already. */
export function kindOf(command: Command, argument: string): Kind | undefined {
  const [family = ''] = pathOf(command).split(' ');
  if (argument === 'TEMPLATE') return 'template';
  if (argument === 'ID') return family in LISTS ? (family as Kind) : 'sandbox';
  const isExisting = argument === 'NAME' && command.name() !== 'create';
  return isExisting && (family === 'template' || family === 'volume') ? family : undefined;
}
