import {
  silenceOf,
  stateError,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import pLimit from 'p-limit';
import type { Change } from './change';
import { deadlineAfter } from './deadline';
import { awaitStored } from './durability';
import type { Parts } from './parts';
import { leaseOf, type SandboxRecord } from './record';
import { resumeRecord } from './resume';
import { changeToMatch } from './settler';

const PAUSES_AT_ONCE = 32;

/** Fails at once, rather than after a call's long silence. Returns the node. */
export async function requireHeard({ nodes }: Parts, nodeId: string) {
  const node = await nodes.find(nodeId);
  if (!node || node.silent) throw silenceOf(nodeId);
  return node;
}

/** Pauses a running sandbox, in its turn. `why` is written with the intent. With `ifIdle` it may go on. */
export async function pauseRecord(
  parts: Parts,
  record: SandboxRecord,
  why: Change,
  { diskOnly = false, ifIdle = false } = {},
): Promise<SandboxRecord> {
  const { bus, records, settler } = parts;
  const { nodeId } = record.sandbox;
  await requireHeard(parts, nodeId);
  const intent = await records.save(record, { ...why, state: 'pausing' });
  const status = await bus
    .call(vmHostCalls.pause, { ...leaseOf(intent), diskOnly, ifIdle }, nodeId)
    .catch(async (error: unknown) => {
      await settler.afterFailure(intent, error);
      throw error;
    });
  const change = changeToMatch(intent, status) ?? {};
  const paused = await records.save(intent, change, { hold: intent.moving !== null });
  if (paused.sandbox.state !== 'paused' && !ifIdle) throw stateError(paused.sandbox, 'running');
  return paused;
}

/** Makes a parked sandbox's pause an ordinary one, in its turn. Only its guest can sync its disk. */
export async function pauseParked(
  parts: Parts,
  record: SandboxRecord,
  why: Change,
  diskOnly: boolean,
): Promise<SandboxRecord> {
  if (!diskOnly) return parts.records.save(record, { ...why, parked: false });
  const awake = await parts.queue.run(0, (ticket) => resumeRecord(parts, record, { ticket }));
  return pauseRecord(parts, awake, why, { diskOnly });
}

/** Whether this is a retry, and the first try reached `goal`. */
export const isDone = (record: SandboxRecord, { operationId }: Caller, goal: Sandbox['state']) =>
  record.operationId === operationId && record.sandbox.state === goal;

export async function pause(
  parts: Parts,
  { id, durable, diskOnly }: ParsedRequestOf<'sandbox.pause'>,
  caller: Caller,
): Promise<Sandbox> {
  const why = { cause: null, notes: { operationId: caller.operationId, moving: null } };
  const paused = await parts.settler.inTurn(caller.project, id, (record) => {
    const { state } = record.sandbox;
    if (state === 'running') return pauseRecord(parts, record, why, { diskOnly });
    if (record.sandbox.parked) return pauseParked(parts, record, why, diskOnly);
    if (diskOnly && !record.sandbox.diskOnly) throw stateError(record.sandbox, 'running');
    if (state === 'paused' && record.moving) return parts.records.save(record, why);
    if (state === 'paused' && (durable || isDone(record, caller, 'paused'))) return record;
    throw stateError(record.sandbox, 'running');
  });
  return durable ? awaitStored(parts, paused, `sandbox ${id} is paused`) : paused.sandbox;
}

/** Returns the sandboxes that it paused. One that fails is left for the caller's next round. */
export async function pauseProject(
  parts: Parts,
  project: string,
  cause: string,
): Promise<string[]> {
  const paused: string[] = [];
  const pauseOne = (id: string) =>
    parts.settler.inTurn(project, id, async (record) => {
      if (record.sandbox.state !== 'running') return;
      await pauseRecord(parts, record, { cause, notes: { moving: null } });
      paused.push(id);
    });
  await pLimit(PAUSES_AT_ONCE).map(await parts.quotas.guestsOf(project), (id) =>
    pauseOne(id).catch((err: unknown) => parts.log.warn({ err, sandboxId: id }, 'a pause failed')),
  );
  return paused;
}

export function changeTimeout(
  parts: Parts,
  request: ParsedRequestOf<'sandbox.timeout'>,
  { project, operationId }: Caller,
) {
  return parts.settler.inTurn(project, request.id, async (record) => {
    const { sandbox } = record;
    if (record.operationId === operationId) return sandbox;
    if (sandbox.state !== 'running' && sandbox.state !== 'paused') {
      throw stateError(sandbox, 'running or paused');
    }
    const { timeoutMs, onTimeout = sandbox.onTimeout } = request;
    const deadline = deadlineAfter(timeoutMs);
    const notes = { operationId, moving: record.moving && { deadline } };
    const change = { timeoutMs, onTimeout, restartTimeout: true, notes };
    return (await parts.records.save(record, change)).sandbox;
  });
}
