import { setTimeout as sleep } from 'node:timers/promises';
import {
  DEFAULT_TIMEOUT_MS,
  randomId,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import { launch } from './births';
import { capture } from './captures';
import { amended } from './confine';
import { historyOf } from './history/first-step';
import { sourceOfStep } from './history/states';
import type { OpenFork } from './open-forks';
import type { Parts } from './parts';
import { rank } from './placement';
import { leaseOf, type SandboxRecord } from './record';
import { latestOf, type Source } from './sources';
import { requireHeard } from './transitions';
import { abandon, abandonIfOpen, childIds, dropForkPoint } from './undo-fork';

const POLL_MS = 50;

type Request = ParsedRequestOf<'sandbox.fork'>;

/** A fork that is open, and what its children start from. */
interface Begun extends Source {
  open: OpenFork;
  parent: Sandbox;
}

/** Opens the fork and captures the parent. Null if something changed since it was read. */
async function begin(
  parts: Parts,
  record: SandboxRecord,
  { operationId, count, step }: { operationId: string; count: number; step?: number },
  ifUnchanged: Record<string, string>,
): Promise<Begun | null> {
  const { bus, forks } = parts;
  const { sandbox: parent, snapshots, warmKey } = record;
  const { id, nodeId, memoryMib } = parent;
  if (step !== undefined || parent.state === 'paused') {
    const source = await (step === undefined
      ? latestOf(parts, record, snapshots)
      : sourceOfStep(parts, record, step));
    const { originId, snapshotId } = source.from;
    const open = forks.draft(operationId, { count, nodeId: originId, pinnedOf: id });
    const unchanged = { ...ifUnchanged, [id]: String(parent.sequence) };
    const opened = await forks.open(open, unchanged, snapshotId).catch((error: unknown) => {
      forks.leave(open);
      throw error;
    });
    return opened ? { ...source, open, parent } : null;
  }
  const { vmm } = (await requireHeard(parts, nodeId)).status;
  // Each try has a fork point of its own, which no stale try can replace or drop.
  const snapshotId = randomId();
  const open = forks.draft(operationId, { count, nodeId, forkPointId: snapshotId });
  const steps = [
    forks.open(open, ifUnchanged, snapshotId),
    bus.call(vmHostCalls.forkPoint, { ...leaseOf(record), pausedAs: null, snapshotId }, nodeId),
  ] as const;
  const [opened, captured] = await Promise.allSettled(steps);
  if (opened.status === 'fulfilled' && opened.value && captured.status === 'fulfilled') {
    const needs = { memoryMib, warmKey, vmm, originId: nodeId };
    return { open, parent, needs, from: { snapshotId, originId: nodeId } };
  }
  dropForkPoint(parts, open);
  await forks.close(open).catch(() => forks.leave(open));
  await Promise.all(steps);
  return null;
}

/** The node that each child tries first. */
async function homes({ nodes }: Parts, { needs }: Begun, { spread, count }: Request) {
  const ids = spread ? rank(await nodes.all(), needs).map(({ id }) => id) : [needs.originId];
  return Array.from({ length: count }, (_, n) => ids[n % ids.length]);
}

async function startChildren(
  parts: Parts,
  begun: Begun,
  request: Request,
  { quota, throwaway }: Caller,
): Promise<Sandbox[]> {
  const { open, parent, from } = begun;
  const { id: parentId, project, template, vcpus, memoryMib, diskMib } = parent;
  // A member's deadline is its group's, which a child is not part of.
  const inherited = parent.timeoutMs ?? (parent.group && DEFAULT_TIMEOUT_MS);
  const { timeoutMs = inherited, onTimeout = parent.onTimeout } = request;
  const { onLost = parent.onLost, checkpointEveryMs = parent.checkpointEveryMs } = request;
  const birth = {
    parentId,
    project,
    template,
    vcpus,
    memoryMib,
    diskMib,
    timeoutMs,
    onTimeout,
    onLost,
    checkpointEveryMs,
    labels: request.labels ?? parent.labels,
    autoResume: parent.autoResume,
    diskOnlyOnTimeout: parent.diskOnlyOnTimeout,
    parentStep: request.step ?? parent.step,
    group: null,
    throwaway,
    history: historyOf(request.history, parent.history),
    ...amended(parent, request),
    ingress: { ...parent.ingress, public: false, ...request.ingress },
    volumes: parent.volumes.map((each) => ({
      ...each,
      mode: each.mode === 'write' ? ('copy' as const) : each.mode,
    })),
  };
  const firstIds = await homes(parts, begun, request);
  // A child of a spread that finds its node full should not be drawn to its parent's.
  const needs = request.spread ? { ...begun.needs, originId: undefined } : begun.needs;
  const clone = { env: {}, stopProcesses: request.stopProcesses };
  const together = Math.ceil(open.count / new Set(firstIds).size);
  const failures: unknown[] = [];
  const starts = childIds(open.operationId, open.count).map((id, n) => {
    const start = { from, needs, quota, clone, together, firstId: firstIds[n], ifFork: open };
    const started = parts.queue.run(
      request.queueMs,
      (ticket) => launch(parts, id, () => Promise.resolve({ birth, start: { ...start, ticket } })),
      () => failures.length > 0,
    );
    started.catch((error: unknown) => failures.push(error));
    return started;
  });
  await Promise.allSettled(starts);
  if (failures.length > 0) throw failures[0];
  return Promise.all(starts);
}

/** One capture and `count` restores. Either all the children start, or none is left. */
export function fork(parts: Parts, request: Request, caller: Caller): Promise<Sandbox[]> {
  const { records, forks } = parts;
  const { operationId } = caller;
  const { count, step } = request;
  const ids = childIds(operationId, count);

  return forks.turns.run(operationId, async () => {
    for (; ; await sleep(POLL_MS)) {
      // Siblings must come from one moment, so a retry of an unfinished fork starts over.
      if (!(await abandonIfOpen(parts, operationId))) continue;
      const earlier = await Promise.all(ids.map((id) => records.find(id)));
      if (earlier.some((child) => child && !child.abandoned)) {
        // A twin of this request may have begun since we looked. Its children count once it ends.
        if (await forks.isOpen(operationId)) continue;
        const now = (await Promise.all(ids.map((id) => records.find(id)))).filter(
          (c) => c !== null,
        );
        const made = now.filter((child) => !child.abandoned).map((child) => child.sandbox);
        if (made.length > 0) return made;
        continue;
      }
      const unchanged = Object.fromEntries(
        ids.map((id, n) => [id, String(earlier[n]?.sandbox.sequence ?? 0)]),
      );
      const open = async (record: SandboxRecord) => {
        await parts.quotas.requireRoom(record.sandbox, caller.quota, count);
        return begin(parts, record, { operationId, count, step }, unchanged);
      };
      const begun = await parts.queue.run(request.queueMs, () =>
        step === undefined
          ? capture(parts, request.id, caller, open)
          : parts.settler.inTurn(caller.project, request.id, open),
      );
      if (!begun) continue;
      try {
        const children = await startChildren(parts, begun, request, caller);
        await forks.close(begun.open);
        dropForkPoint(parts, begun.open);
        return children;
      } catch (error) {
        // The first failure is the one to report, and upkeep finishes what this cannot.
        await abandon(parts, begun.open).catch(() => undefined);
        throw error;
      }
    }
  });
}
