import {
  OffshootError,
  stateError,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import type { Parts } from './parts';
import { leaseOf, type Change, type SandboxRecord } from './record';

/** Pauses a running sandbox, in its turn. `why` is written with the intent. */
export async function pauseRecord(
  { bus, records, settler }: Parts,
  record: SandboxRecord,
  why: Change,
): Promise<Sandbox> {
  const intent = await records.save(record, { ...why, state: 'pausing' });
  const status = await settler.attempt(intent, () =>
    bus.call(vmHostCalls.pause, leaseOf(intent), intent.sandbox.nodeId),
  );
  const { sandbox } = await settler.match(intent, status);
  if (sandbox.state !== 'paused') throw stateError(sandbox, 'running');
  return sandbox;
}

/** Deletes a sandbox, in its turn. Its snapshot goes when the event arrives. */
export async function deleteRecord(
  { records, settler }: Parts,
  record: SandboxRecord,
  why: Change,
): Promise<Sandbox> {
  // A lost one's guest, if it lives, is ended when its node returns.
  const hasGuest = !['paused', 'lost'].includes(record.sandbox.state);
  const intent = await records.save(record, { ...why, state: hasGuest ? 'deleting' : 'deleted' });
  return (await settler.settle(intent)).sandbox;
}

/** Runs a change in the sandbox's turn, unless this is a retry and the first try reached `goal`. */
function once(
  { settler }: Parts,
  id: string,
  { project, operationId }: Caller,
  goal: Sandbox['state'],
  change: (record: SandboxRecord) => Promise<Sandbox>,
): Promise<Sandbox> {
  return settler.inTurn(project, id, (record) => {
    const done = record.operationId === operationId && record.sandbox.state === goal;
    return done ? record.sandbox : change(record);
  });
}

export function pause(parts: Parts, request: ParsedRequestOf<'sandbox.pause'>, caller: Caller) {
  if (request.durable) {
    throw new OffshootError(
      'unsupported',
      'durable: this release keeps a snapshot on its node only',
    );
  }
  return once(parts, request.id, caller, 'paused', (record) => {
    if (record.sandbox.state !== 'running') throw stateError(record.sandbox, 'running');
    return pauseRecord(parts, record, { operationId: caller.operationId, cause: null });
  });
}

export function resume(parts: Parts, request: ParsedRequestOf<'sandbox.resume'>, caller: Caller) {
  const { bus, records, nodes, settler } = parts;
  return once(parts, request.id, caller, 'running', async (record) => {
    const { state, snapshotId, nodeId, project, epoch, cause } = record.sandbox;
    const resumable = state === 'paused' || (state === 'lost' && request.recover);
    if (!resumable || snapshotId === null) throw stateError(record.sandbox, 'paused');
    nodes.requireReady(nodeId);
    const { timeoutMs = record.sandbox.timeoutMs } = request;
    const intent = await records.save(record, {
      state: 'resuming',
      epoch: epoch + 1,
      operationId: caller.operationId,
      cause: state === 'lost' ? cause : null,
      resuming: { timeoutMs, rewinds: state === 'lost' },
    });
    const start = {
      ...leaseOf(intent),
      project,
      from: { snapshotId, originId: nodeId },
      clone: null,
    };
    await settler.attempt(intent, () =>
      nodes.counting(nodeId, () => bus.call(vmHostCalls.start, start, nodeId)),
    );
    return (await records.save(intent, { state: 'running', cause: null })).sandbox;
  });
}

export function setTimeout(
  parts: Parts,
  request: ParsedRequestOf<'sandbox.timeout'>,
  caller: Caller,
) {
  return parts.settler.inTurn(caller.project, request.id, async (record) => {
    const { sandbox } = record;
    if (record.operationId === caller.operationId) return sandbox;
    if (sandbox.state !== 'running' && sandbox.state !== 'paused') {
      throw stateError(sandbox, 'running or paused');
    }
    const { timeoutMs, onTimeout = sandbox.onTimeout } = request;
    const change = { timeoutMs, onTimeout, restartTimeout: true, operationId: caller.operationId };
    return (await parts.records.save(record, change)).sandbox;
  });
}

export function remove(parts: Parts, { id }: ParsedRequestOf<'sandbox.delete'>, caller: Caller) {
  return once(parts, id, caller, 'deleted', (record) => {
    if (record.sandbox.state === 'deleted') throw stateError(record.sandbox, 'there');
    return deleteRecord(parts, record, { operationId: caller.operationId, cause: null });
  });
}
