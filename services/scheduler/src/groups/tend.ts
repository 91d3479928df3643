import {
  meteringCalls,
  OffshootError,
  parseUsd,
  type Caller,
  type GroupSummary,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { allEnded } from '@offshoot/service';
import pLimit from 'p-limit';
import { deadlineAfter } from '../deadline';
import { deleteRecord } from '../deletion';
import { park } from '../parking';
import type { Parts } from '../parts';
import { dropTemplate } from '../undo-fork';
import type { GroupRecord } from './groups';
import { memberIds } from './members';

const AT_ONCE = 32;

const isEnding = ({ state }: GroupSummary) => state === 'deleting' || state === 'deleted';
const isOverdue = ({ deadline }: GroupSummary) => !!deadline && Date.parse(deadline) <= Date.now();

const amended = (record: GroupRecord, fields: Partial<GroupSummary>): GroupRecord => ({
  ...record,
  group: { ...record.group, ...fields },
});

export function requireThere({ id, state, cause }: GroupSummary): void {
  if (state !== 'deleted') return;
  throw new OffshootError('not_found', `group ${id} was deleted${cause ? `: ${cause}` : ''}`);
}

/** One failure does not keep `work` from the other members. */
async function forEachMember(group: GroupSummary, work: (id: string) => Promise<unknown>) {
  const limit = pLimit(AT_ONCE);
  await allEnded(memberIds(group).map((id) => limit(work, id)));
}

/** Safe to repeat, and for replicas to do at once. */
async function finishDeletion(parts: Parts, { group, ownTemplate }: GroupRecord) {
  const cause = group.cause === null ? 'its group was deleted' : "its group's timeout passed";
  await forEachMember(group, (id) =>
    parts.settler.turn(id, async (member) => {
      if (member && member.sandbox.state !== 'deleted') {
        await deleteRecord(parts, member, { cause }, true);
      }
    }),
  );
  await dropTemplate(parts, group.project, ownTemplate);
  return (await parts.groups.change(group.id, (now) => amended(now, { state: 'deleted' }))).group;
}

/** Parks the members of a group whose budget is spent, and again whenever its cost still rises. */
async function holdToBudget(parts: Parts, { group, stoppedAtUsd }: GroupRecord): Promise<void> {
  const { id, project, budgetUsd } = group;
  if (budgetUsd === null) return;
  const { usd } = await parts.bus.call(meteringCalls.spent, { project, groupId: id });
  if (parseUsd(usd) < parseUsd(budgetUsd) || usd === stoppedAtUsd) return;
  const cause = `group ${id} has spent its budget of $${budgetUsd}`;
  const stopped = await parts.groups.change(id, (now) =>
    isEnding(now.group) || now.group.budgetUsd !== budgetUsd
      ? now
      : { ...amended(now, { state: 'spent', cause }), stoppedAtUsd: usd },
  );
  if (stopped.group.state !== 'spent') return;
  await forEachMember(group, (memberId) => park(parts, memberId, cause));
}

/** Does what is due for a group: its timeout, its budget, or a deletion that was cut short. */
export async function tendGroup(parts: Parts, id: string): Promise<void> {
  const record = await parts.groups.change(id, (now) =>
    !isEnding(now.group) && isOverdue(now.group)
      ? amended(now, { state: 'deleting', cause: 'its timeout passed' })
      : now,
  );
  if (record.group.state === 'deleting') await finishDeletion(parts, record);
  else if (record.group.state !== 'deleted') await holdToBudget(parts, record);
}

export async function deleteGroup(parts: Parts, id: string, { project, operationId }: Caller) {
  const found = await parts.groups.get(project, id);
  if (found.operationId !== operationId) requireThere(found.group);
  const record = await parts.groups.change(id, (now) =>
    isEnding(now.group)
      ? now
      : { ...amended(now, { state: 'deleting', cause: null }), operationId },
  );
  return finishDeletion(parts, record);
}

export async function updateGroup(
  { groups, bus }: Parts,
  { id, timeoutMs, budgetUsd }: ParsedRequestOf<'group.update'>,
  { project, operationId }: Caller,
): Promise<GroupSummary> {
  await groups.get(project, id);
  const spent = budgetUsd && (await bus.call(meteringCalls.spent, { project, groupId: id }));
  const isFreed = budgetUsd === null || (spent && parseUsd(spent.usd) < parseUsd(budgetUsd));
  const updated = await groups.change(id, (now) => {
    if (now.operationId === operationId) return now;
    requireThere(now.group);
    if (isEnding(now.group)) throw new OffshootError('wrong_state', `group ${id} is being deleted`);
    const next = amended(now, {
      ...(timeoutMs !== undefined && { deadline: deadlineAfter(timeoutMs) }),
      ...(budgetUsd !== undefined && { budgetUsd }),
      ...(isFreed && { state: 'running', cause: null }),
    });
    return { ...next, operationId, stoppedAtUsd: null };
  });
  return updated.group;
}
