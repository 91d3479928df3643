import {
  hasCode,
  OffshootError,
  stateError,
  type Caller,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { counter } from '@offshoot/telemetry';
import type { Change } from './change';
import { withLastDurableStep } from './history/states';
import { backToStored, isStored, type Lineage } from './lineage';
import type { Parts } from './parts';
import { NoRoom } from './placement';
import type { Ticket } from './queue';
import { epochAfter } from './rebuild';
import type { SandboxRecord } from './record';
import { latestOf } from './sources';
import { isDone } from './transitions';

const recoveries = counter(
  'offshoot.scheduler.recoveries',
  'Lost sandboxes that were brought back',
);

export interface Resumption {
  ticket: Ticket;
  operationId?: string;
  timeoutMs?: number | null;
  /** Only on this node. */
  nodeId?: string;
  quota?: Caller['quota'];
  /** The step that its owner takes it back to. */
  step?: number;
}

/** Starts a paused or lost sandbox from the latest of `snapshots`, in its turn. */
export async function restore(
  parts: Parts,
  record: SandboxRecord,
  snapshots: Lineage,
  how: Resumption,
): Promise<SandboxRecord> {
  const { ticket, operationId, timeoutMs = record.sandbox.timeoutMs, nodeId: onlyId } = how;
  const { quota, step } = how;
  const { state, nodeId: fromNodeId, parked, group } = record.sandbox;
  if (record.rebuilt) await parts.rebuild.requireFenced();
  if (group && operationId !== undefined) await parts.groups.requireBudget(group.id);
  const { from, needs } = await latestOf(parts, record, snapshots);
  const keepsDeadline = parked && how.timeoutMs === undefined;
  const rewinds = state === 'lost';
  const resuming = { timeoutMs, rewinds, snapshots, fromNodeId, step, keepsDeadline };
  // A resume that was asked for ends a move, and counts its timeout from now. A rewind does not.
  const moving = step === undefined ? null : record.moving;
  const asked = operationId === undefined ? {} : { operationId, moving };
  // A step may be gone back to again and again, and must not draw the same random bytes each time.
  const clone = step === undefined ? null : { env: {} };
  const leaving = record.moving !== null && operationId === undefined;
  const intent = (before: SandboxRecord): Change => ({
    state: 'resuming',
    epoch: epochAfter(before),
    notes: { resuming, rebuilt: false, checkpointing: null, ...asked },
  });
  return parts.placer.start(record, {
    ticket,
    from,
    intent,
    quota,
    clone,
    needs: { ...needs, onlyId },
    // The origin is known to fit, and has every layer, so no other node need be looked at.
    firstId: leaving || (onlyId ?? from.originId) !== from.originId ? undefined : from.originId,
    leftId: leaving ? fromNodeId : undefined,
  });
}

/** Resumes a paused sandbox, in its turn. */
export async function resumeRecord(parts: Parts, record: SandboxRecord, how: Resumption) {
  const { records, settler } = parts;
  try {
    return await restore(parts, record, record.snapshots, how);
  } catch (error) {
    if (isStored(record.snapshots)) throw error;
    const now = await records.find(record.sandbox.id);
    if (now?.sandbox.state !== 'paused' || now.sandbox.snapshotId !== record.sandbox.snapshotId) {
      throw error;
    }
    let after = now;
    if (error instanceof NoRoom && error.code === 'unavailable') {
      after = await settler.settle(now);
    } else if (hasCode(error, 'not_found') && now.sandbox.epoch > record.sandbox.epoch) {
      const cause = 'its node no longer has its last pause, and had not uploaded it';
      after = await records.save(now, { state: 'lost', cause, notes: { loss: 'ended' } });
    }
    throw after.sandbox.state === 'lost' ? stateError(after.sandbox, 'paused') : error;
  }
}

/** Takes a lost sandbox back to its latest snapshot that can be had, in its turn. */
export async function recoverRecord(parts: Parts, record: SandboxRecord, how: Resumption) {
  const { sandbox } = record;
  const snapshots = await withLastDurableStep(parts, record);
  const { latest, stored } = snapshots;
  if (!latest) throw stateError(sandbox, 'paused');
  const outOfReach = !isStored(snapshots) && (await parts.nodes.isDead(latest.originId));
  if (outOfReach && !stored) {
    const why = `its only snapshot is on node ${latest.originId}, which is dead`;
    throw new OffshootError('sandbox_lost', `sandbox ${sandbox.id} is lost, and ${why}`);
  }
  const fallback = backToStored(snapshots);
  const recovered = await restore(parts, record, outOfReach ? fallback : snapshots, how).catch(
    async (error: unknown) => {
      const hasEarlier = stored && !outOfReach && !isStored(snapshots);
      if (!hasEarlier || !hasCode(error, 'not_found', 'corrupt')) throw error;
      const failed = await parts.records.find(sandbox.id);
      if (failed?.sandbox.state !== 'lost') throw error;
      return restore(parts, failed, backToStored(failed.snapshots), how);
    },
  );
  recoveries.add();
  return recovered;
}

export function resume(parts: Parts, request: ParsedRequestOf<'sandbox.resume'>, caller: Caller) {
  const { id, recover, timeoutMs, nodeId } = request;
  const { project, operationId, quota } = caller;
  // The wait for room is outside the turn, so that the sandbox can be deleted meanwhile.
  return parts.queue.run(request.queueMs, (ticket) =>
    parts.settler.inTurn(project, id, async (record) => {
      if (isDone(record, caller, 'running')) return record.sandbox;
      // Its node may be back, with the pause.
      if (record.sandbox.state === 'lost' && record.loss === 'stranded') {
        record = await parts.settler.settle(record);
      }
      const { state } = record.sandbox;
      const how = { ticket, operationId, timeoutMs, nodeId, quota };
      if (state === 'paused') return (await resumeRecord(parts, record, how)).sandbox;
      if (state === 'lost' && recover) return (await recoverRecord(parts, record, how)).sandbox;
      throw stateError(record.sandbox, 'paused');
    }),
  );
}
