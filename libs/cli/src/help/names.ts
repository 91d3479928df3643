import { Offshoot } from '@offshoot/sdk';
import type { Command } from 'commander';
import { allOf } from '../calls';
import { openClient } from '../client';
import { pathOf } from './examples';

const ids = async (list: AsyncIterable<{ id: string }>) => (await allOf(list)).map(({ id }) => id);
const names = async (list: AsyncIterable<{ name: string }>) =>
  (await allOf(list)).map(({ name }) => name);

const LISTS = {
  sandbox: ({ sandbox }) => ids(sandbox.list()),
  group: ({ group }) => ids(group.list()),
  job: ({ job }) => ids(job.list()),
  artifact: ({ artifact }) => ids(artifact.list()),
  key: ({ key }) => ids(key.list()),
  template: ({ template }) => names(template.list()),
  volume: ({ volume }) => names(volume.list()),
  node: async ({ node }) => (await node.list()).nodes.map(({ id }) => id),
} satisfies Record<string, (offshoot: Offshoot) => Promise<string[]>>;

export type Kind = keyof typeof LISTS;

export const isKind = (word: string): word is Kind => Object.hasOwn(LISTS, word);

/** All that a word of this kind may be. */
export const wordsOf = async (kind: Kind, options?: Parameters<typeof openClient>[0]) =>
  LISTS[kind](Offshoot.from(await openClient(options)));

/** The same for a hint, which is not worth a wait or an error. */
export const knownWordsOf = (kind: Kind) => wordsOf(kind, { retryForMs: 0 }).catch(() => []);

/** What a command's argument names, if that is something that exists already. */
export function kindOf(command: Command, argument: string): Kind | undefined {
  const [family = ''] = pathOf(command).split(' ');
  if (argument === 'TEMPLATE') return 'template';
  if (argument === 'ID') return isKind(family) ? family : 'sandbox';
  const isExisting = argument === 'NAME' && command.name() !== 'create';
  return isExisting && (family === 'template' || family === 'volume') ? family : undefined;
}
