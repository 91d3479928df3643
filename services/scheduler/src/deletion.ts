import {
  hasCode,
  hasGuest,
  stateError,
  type Caller,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import type { Change } from './change';
import type { Parts } from './parts';
import type { SandboxRecord } from './record';
import { Conflict } from './records';
import { isDone } from './transitions';
import { saveVolumes } from './volumes';

/** Saves its volumes, and holds its turn meanwhile. Gives the record as it then is. */
async function afterSaving(parts: Parts, given: SandboxRecord): Promise<SandboxRecord> {
  const { records, settler } = parts;
  if (!given.sandbox.volumes.some(({ mode }) => mode === 'write')) return given;
  const record = await settler.atRest(given);
  if (record.sandbox.state === 'deleted') return record;
  const held = await records.save(record, {}, { hold: true });
  try {
    await saveVolumes(parts, held);
    return held;
  } catch (error) {
    // Its guest may have ended since the record was written.
    const now = await settler.settle(held, { hold: true }).catch(() => held);
    throw now.sandbox.state === held.sandbox.state ? error : new Conflict(held.sandbox.id);
  }
}

/**
 * Deletes a sandbox, in its turn. Its snapshots go when the event arrives. If its node cannot be
 * reached, the guest is ended when it can, and is frozen with the node's lease at the latest.
 */
export async function deleteRecord(
  parts: Parts,
  given: SandboxRecord,
  why: Change,
  discard = false,
): Promise<SandboxRecord> {
  const { records, settler, nodes } = parts;
  const record = discard ? given : await afterSaving(parts, given);
  const { state, nodeId } = record.sandbox;
  if (!hasGuest(state)) return records.save(record, { ...why, state: 'deleted' });
  const intent = await records.save(record, { ...why, state: 'deleting' });
  return settler.settle(intent).catch(async (error: unknown) => {
    if (!hasCode(error, 'unavailable') || error instanceof Conflict) throw error;
    await nodes.doubt(nodeId);
    return records.save(intent, { state: 'deleted' });
  });
}

/** It needs no record at rest: whatever was cut short, the end of its epoch ends that too. */
export function remove(
  parts: Parts,
  { id, discard }: ParsedRequestOf<'sandbox.delete'>,
  caller: Caller,
) {
  return parts.settler.turnOf(caller.project, id, async (record) => {
    if (isDone(record, caller, 'deleted')) return record.sandbox;
    if (record.sandbox.state === 'deleted') throw stateError(record.sandbox, 'there');
    const why = { cause: null, notes: { operationId: caller.operationId, abandoned: false } };
    return (await deleteRecord(parts, record, why, discard)).sandbox;
  });
}
