import {
  derivedId,
  hasCode,
  OffshootError,
  snapshotStoreCalls,
  stateError,
  vmHostCalls,
  type Caller,
  type CaptureSource,
  type ParsedRequestOf,
  type Sandbox,
  type Template,
} from '@offshoot/contracts';
import type { Parts } from './parts';
import { leaseOf } from './record';

/** Has the node capture a running or paused sandbox, in that sandbox's turn. */
export function capture<T>(
  { settler, nodes }: Parts,
  id: string,
  { project }: Caller,
  work: (source: CaptureSource, sandbox: Sandbox) => Promise<T>,
): Promise<T> {
  return settler.inTurn(project, id, async (record) => {
    const { sandbox } = record;
    const { state, snapshotId } = sandbox;
    if (state !== 'running' && state !== 'paused') throw stateError(sandbox, 'running or paused');
    nodes.requireReady(sandbox.nodeId);
    try {
      return await work(
        { ...leaseOf(record), pausedAs: state === 'paused' ? snapshotId : null },
        sandbox,
      );
    } catch (error) {
      // The node no longer runs it, and the caller should hear what became of it.
      if (!hasCode(error, 'wrong_state')) throw error;
      throw stateError((await settler.settle(record)).sandbox, 'running');
    }
  });
}

export async function snapshot(
  parts: Parts,
  { id, name }: ParsedRequestOf<'sandbox.snapshot'>,
  caller: Caller,
): Promise<Template> {
  const { bus } = parts;
  const snapshotId = derivedId(caller.operationId, 'snapshot');
  const find = () => bus.call(snapshotStoreCalls.find, { project: caller.project, template: name });
  const taken = await find();
  if (taken?.id === snapshotId) return taken;
  if (taken) throw new OffshootError('already_exists', `there is already a template "${name}"`);
  await capture(parts, id, caller, (source, { nodeId }) =>
    bus.call(vmHostCalls.snapshot, { ...source, snapshotId, name }, nodeId),
  );
  const made = await find();
  if (made?.id === snapshotId) return made;
  throw new OffshootError('not_found', `template "${name}" was deleted as soon as it was made`);
}
