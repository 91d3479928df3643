import { createHash } from 'node:crypto';
import {
  DEFAULT_QUEUE_MS,
  MAX_SEED,
  OffshootError,
  type Group,
  type GroupSummary,
  type Sandbox,
} from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import type { Change } from '../change';
import { wantsReplacement } from '../indexes';
import { NO_SNAPSHOTS } from '../lineage';
import type { Parts } from '../parts';
import type { Ticket } from '../queue';
import { epochAfter } from '../rebuild';
import type { SandboxRecord } from '../record';
import { childIds } from '../undo-fork';
import type { GroupRecord } from './groups';

const replacements = counter('offshoot.scheduler.replacements', 'Lost members that started over');

export const memberIds = ({ id, count }: GroupSummary) => childIds(id, count);

/** No two members share one, and groups whose seeds are neighbours are as unrelated as any. */
export function seedOf({ seed }: GroupSummary, index: number): number {
  const first = createHash('sha256').update(String(seed)).digest().readUInt32BE();
  return (first + index) % (MAX_SEED + 1);
}

/** What a member starts from. Its forks have the same variables. */
export function startOf({ group, from, needs, env, seeded }: GroupRecord, index: number) {
  const seed = String(seedOf(group, index));
  const own = {
    OFFSHOOT_GROUP_ID: group.id,
    OFFSHOOT_GROUP_SIZE: String(group.count),
    OFFSHOOT_MEMBER_INDEX: String(index),
    OFFSHOOT_MEMBER_SEED: seed,
    ...(seeded && { OFFSHOOT_SEED: seed }),
  };
  return { from, needs, clone: { env: { ...env, ...own } } };
}

export async function withMembers({ records }: Parts, group: GroupSummary): Promise<Group> {
  const describe = async (id: string, index: number): Promise<Group['members'][number]> => {
    const found = (await records.find(id))?.sandbox;
    const { state = 'deleted', parked = false, nodeId = null } = found ?? {};
    const replaced = found?.group?.replaced ?? 0;
    return { id, index, seed: seedOf(group, index), replaced, state, parked, nodeId };
  };
  return { ...group, members: await Promise.all(memberIds(group).map(describe)) };
}

/** Starts a lost member over from its group's state, under the same id. In its turn. */
export async function replace(parts: Parts, record: SandboxRecord, ticket: Ticket) {
  const { groups, forks, placer, records } = parts;
  const { group: place, timeoutMs, nodeId: fromNodeId } = record.sandbox;
  if (place && (await forks.isOpen(place.id))) {
    throw new OffshootError('unavailable', `group ${place.id} is still starting`);
  }
  const group = place && (await groups.find(place.id));
  if (!group || group.group.state.startsWith('delet')) {
    return records.save(record, { notes: { member: null } });
  }
  await groups.requireBudget(place.id);
  const resuming = {
    timeoutMs,
    fromNodeId,
    rewinds: true,
    replaces: true,
    snapshots: NO_SNAPSHOTS,
  };
  const intent = (before: SandboxRecord): Change => ({
    state: 'resuming',
    epoch: epochAfter(before),
    notes: { resuming, checkpointing: null },
  });
  const start = { ...startOf(group, place.index), ticket, intent };
  const replaced = await inSpan('scheduler.replace', () => placer.start(record, start));
  replacements.add();
  return replaced;
}

/** Notes that a member is about to get its first request. One that is lost is first replaced. */
export async function engage(parts: Parts, project: string, id: string): Promise<Sandbox> {
  const { records, settler, queue } = parts;
  const known = await records.get(project, id);
  if (known.member?.engaged ?? true) return known.sandbox;
  const work = async (found: SandboxRecord, ticket: Ticket) => {
    if (found.member?.engaged ?? true) return found.sandbox;
    let record = await settler.settle(found);
    if (wantsReplacement(record)) record = await replace(parts, record, ticket);
    const { member, sandbox } = record;
    if (!member || sandbox.state === 'deleted') return sandbox;
    const notes = { member: { ...member, engaged: true } };
    return (await records.save(record, { notes })).sandbox;
  };
  return queue.run(DEFAULT_QUEUE_MS, (ticket) =>
    settler.turnOf(project, id, (found) => work(found, ticket)),
  );
}
