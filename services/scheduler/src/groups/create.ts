import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, OffshootError, randomId, type Caller, type Group } from '@offshoot/contracts';
import pLimit from 'p-limit';
import { launch } from '../births';
import { deadlineAfter } from '../deadline';
import type { Node } from '../nodes';
import type { OpenFork } from '../open-forks';
import type { Parts } from '../parts';
import { couldRun, NoRoom, roomOn, whyNot } from '../placement';
import { abandon, abandonIfOpen, childIds, deleteChildren } from '../undo-fork';
import type { GroupRecord } from './groups';
import type { Claim } from './line';
import { memberIds, seedOf, startOf, withMembers } from './members';
import { planOf, type Plan, type Request } from './plan';

const POLL_MS = 50;
const STARTS_AT_ONCE = 100;
/** For room that a lone sandbox took just after the group had counted it. */
const MEMBER_QUEUE_MS = 2000;

const sum = (numbers: number[]) => numbers.reduce((total, each) => total + each, 0);

/** Throws `NoRoom` unless the whole group fits beside those ahead of it. */
function requireRoom({ group: { count }, needs }: GroupRecord, cluster: Node[], ahead: Claim[]) {
  const able = cluster.filter((node) => couldRun(node, needs));
  if (!able.some(({ status }) => status.state === 'ready')) throw whyNot(cluster, needs);
  const most = sum(able.map(({ status }) => status.maxSandboxes));
  if (count > most) {
    const message = `a group of ${count} cannot start: the cluster runs at most ${most} sandboxes`;
    throw new OffshootError('no_capacity', message, { retryable: false });
  }
  const room = sum(able.map(roomOn)) - sum(ahead.map((claim) => claim.count));
  if (count <= room) return;
  const message = `a group of ${count} cannot start: there is room for ${Math.max(room, 0)} now`;
  throw new NoRoom('no_capacity', message);
}

/** A quota that only groups ahead stand in the way of is worth waiting for, since they may fail. */
async function requireQuota({ quotas }: Parts, plan: Plan, { quota }: Caller, ahead: Claim[]) {
  const { project, count } = plan.record.group;
  await quotas.requireRoom(plan.birth, quota, count);
  const claimed = sum(ahead.filter((each) => each.project === project).map((each) => each.count));
  if (claimed === 0) return;
  await quotas.requireRoom(plan.birth, quota, count + claimed).catch((error: unknown) => {
    if (!hasCode(error, 'quota_exceeded')) throw error;
    throw new NoRoom('no_capacity', 'earlier groups may take up the quota of its project');
  });
}

/** Starts every member, or else deletes those that did start. */
async function startMembers(parts: Parts, { record, birth }: Plan, open: OpenFork, caller: Caller) {
  const { group } = record;
  const failures: unknown[] = [];
  const startOne = (id: string, index: number) => {
    const place = { id: group.id, index, seed: seedOf(group, index), replaced: 0 };
    const start = {
      ...startOf(record, index),
      together: group.count,
      quota: caller.quota,
      ifFork: open,
    };
    return parts.queue.run(
      MEMBER_QUEUE_MS,
      (ticket) => {
        const plan = { birth: { ...birth, group: place }, start: { ...start, ticket } };
        const member = { engaged: false, replace: group.replace };
        return launch(parts, id, () => Promise.resolve(plan), member);
      },
      () => failures.length > 0,
    );
  };
  await pLimit(STARTS_AT_ONCE).map(memberIds(group), async (id, index) => {
    if (failures.length === 0) await startOne(id, index).catch((e: unknown) => failures.push(e));
  });
  if (failures.length === 0) return;
  const [first] = failures;
  if (!hasCode(first, 'no_capacity') || !first.retryable) throw first;
  await deleteChildren(parts, open);
  throw new NoRoom('no_capacity', `a group of ${group.count} cannot start: the cluster filled up`);
}

async function start(parts: Parts, request: Request, caller: Caller, open: OpenFork) {
  const { line, queue, nodes, forks, groups } = parts;
  const template = open.group?.ownTemplate ?? request.template ?? '';
  const plan = await planOf(parts, request, caller, template);
  const { record } = plan;
  await line.hold(record.group, (placesAhead) =>
    queue.run(request.queueMs, async ({ queuedMs }) => {
      // Read first: a group that leaves the line has entered the nodes' counts by then.
      const ahead = await placesAhead();
      await requireQuota(parts, plan, caller, ahead);
      if (queuedMs > 0) requireRoom(record, await nodes.census(), ahead);
      requireRoom(record, await nodes.all(), ahead);
      await startMembers(parts, plan, open, caller);
    }),
  );
  const group = { ...record.group, deadline: deadlineAfter(request.timeoutMs) };
  await forks.close(open, groups.writing({ ...record, group }));
  return group;
}

/** A group starts as an open fork, so whatever cuts that short, upkeep deletes its members. */
export function createGroup(parts: Parts, request: Request, caller: Caller): Promise<Group> {
  const { forks, groups, records } = parts;
  const { project, operationId: id } = caller;
  const [firstId = ''] = childIds(id, 1);
  return forks.turns.run(id, async () => {
    for (; ; await sleep(POLL_MS)) {
      if (!(await abandonIfOpen(parts, id))) continue;
      // A twin of this request may be at work. It cannot end without changing the first member.
      const first = await records.find(firstId);
      if (await forks.isOpen(id)) continue;
      const made = await groups.find(id);
      if (made) return withMembers(parts, made.group);
      const ownTemplate =
        request.from === undefined ? null : `group-${id}-${randomId().slice(0, 4)}`;
      const open = forks.draft(id, {
        count: request.count,
        nodeId: '',
        group: { project, ownTemplate },
      });
      try {
        const unchanged = { [firstId]: String(first?.sandbox.sequence ?? 0) };
        if (!(await forks.open(open, unchanged, ''))) continue;
        return await withMembers(parts, await start(parts, request, caller, open));
      } catch (error) {
        // The first failure is the one to report, and upkeep finishes what this cannot.
        await abandon(parts, open).catch(() => undefined);
        throw error;
      }
    }
  });
}
