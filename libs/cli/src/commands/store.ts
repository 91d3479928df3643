import type { ResultOf } from '@offshoot/contracts';
import type { Command } from 'commander';
import { call } from '../calls';
import { jsonFlag } from '../flags';
import { printResult, table, type Cell, type JsonFlag } from '../output';

const amount = ({ count, bytes }: { count: number; bytes: number }) =>
  `${count} (${(bytes / 2 ** 20).toFixed(1)} MiB)`;

function lines(status: ResultOf<'store.status'>): string[] {
  const { snapshots, backlog, lastRound } = status;
  const round: Cell[][] = lastRound
    ? [
        ['  blobs', amount(lastRound.blobs)],
        ['  condemned', amount(lastRound.condemned)],
        ['  deleted', amount(lastRound.deleted)],
      ]
    : [];
  return table([
    ['snapshots', `${snapshots.stored} stored, ${snapshots.pending} only on their nodes`],
    ['images', status.images],
    ['boot snapshots', status.boots],
    ['to do', `${backlog.reviews} reviews, ${backlog.erasures} erasures, ${backlog.drops} drops`],
    ['grace period', `${status.graceMs / 1000} s`],
    ['last round', lastRound?.at ?? 'none yet'],
    ...round,
    ...status.blocked.map((reason) => ['blocked', reason]),
    ...status.unreadable.map((key) => ['unreadable', key]),
  ]);
}

const show = (operation: 'store.status' | 'store.collect') => async (flags: JsonFlag) => {
  const status = await call(operation, {});
  printResult(flags, status, lines(status));
};

export function addStoreCommands(program: Command): void {
  const store = program.command('store').description('look at the object store, and collect it');
  store
    .command('status')
    .description('show what is stored, pending and condemned, and what blocks collection')
    .addOption(jsonFlag())
    .action(show('store.status'));
  store
    .command('collect')
    .description('run a round of the collector now; the grace period still applies')
    .addOption(jsonFlag())
    .action(show('store.collect'));
}
