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
import { earlierTry, launch } from './births';
import type { Parts } from './parts';
import { leaseOf } from './record';
import { deleteRecord } from './transitions';

/** Has the node capture a running or paused sandbox, in that sandbox's turn. */
function capture<T>(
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

/** Deletes what there is of a fork that did not complete, so that a retry can make it again. */
async function abandon(parts: Parts, ids: string[]): Promise<void> {
  const why = { abandoned: true, cause: 'its fork failed' };
  const deletions = ids.map((id) =>
    parts.settler.turns.run(id, async () => {
      const child = await parts.records.find(id);
      if (child && !child.abandoned) await deleteRecord(parts, child, why);
    }),
  );
  // A child is marked before its node is asked, so one that fails here is deleted when it settles.
  await Promise.allSettled(deletions);
}

/** One capture and `count` restores. Either all the children start, or none is left. */
export function fork(
  parts: Parts,
  request: ParsedRequestOf<'sandbox.fork'>,
  caller: Caller,
): Promise<Sandbox[]> {
  const { bus, settler } = parts;
  const ids = Array.from({ length: request.count }, (_, n) =>
    derivedId(caller.operationId, `child ${n}`),
  );
  const from = { snapshotId: derivedId(caller.operationId, 'fork point') };
  // If this fails, the node drops the fork point by itself later.
  const dropForkPoint = (nodeId: string) =>
    void bus.call(vmHostCalls.drop, from, nodeId).catch(() => undefined);
  return settler.turns.run(`fork ${caller.operationId}`, async () => {
    const earlier = await Promise.all(
      ids.map((id) => settler.turns.run(id, () => earlierTry(parts, id))),
    );
    const made = earlier.flatMap((child) => (child && !child.abandoned ? [child.sandbox] : []));
    if (made[0]) dropForkPoint(made[0].nodeId);
    if (made.length === ids.length) return made;
    // Siblings must come from one moment, so a fork that a crash cut short starts over.
    if (made.length > 0) await abandon(parts, ids);

    const parent = await capture(parts, request.id, caller, async (source, sandbox) => {
      await bus.call(vmHostCalls.forkPoint, { ...source, ...from }, sandbox.nodeId);
      return sandbox;
    });
    const { project, nodeId, template, vcpus, memoryMib } = parent;
    const {
      timeoutMs = parent.timeoutMs,
      onTimeout = parent.onTimeout,
      labels = parent.labels,
    } = request;
    const birth = {
      project,
      nodeId,
      template,
      vcpus,
      memoryMib,
      labels,
      timeoutMs,
      onTimeout,
      parentId: parent.id,
    };
    const hadTries = earlier.some((child) => child !== null);
    const starts = ids.map((id) =>
      settler.turns.run(id, async () => {
        const abandoned = hadTries ? await earlierTry(parts, id) : null;
        return launch(parts, { ...birth, id }, { from, env: {}, abandoned });
      }),
    );
    const results = await Promise.allSettled(starts);
    dropForkPoint(nodeId);
    if (results.some(({ status }) => status === 'rejected')) await abandon(parts, ids);
    return Promise.all(starts);
  });
}
