import {
  derivedId,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import { earlierTry, launch } from './births';
import { capture } from './captures';
import type { Parts } from './parts';
import type { OpenFork } from './records';
import { deleteRecord } from './transitions';

const turnOf = (operationId: string) => `fork ${operationId}`;
const forkPointOf = (operationId: string) => ({ snapshotId: derivedId(operationId, 'fork point') });
const childIds = (operationId: string, count: number) =>
  Array.from({ length: count }, (_, n) => derivedId(operationId, `child ${n}`));

function dropForkPoint({ bus }: Parts, operationId: string, nodeId: string): void {
  // If this fails, the node drops the fork point by itself later.
  bus.call(vmHostCalls.drop, forkPointOf(operationId), nodeId).catch(() => undefined);
}

/** Deletes what there is of a fork that did not complete. It stays open until that has worked. */
async function abandon(parts: Parts, operationId: string, { nodeId, count }: OpenFork) {
  const { records, settler } = parts;
  const why = { abandoned: true, cause: 'its fork failed' };
  dropForkPoint(parts, operationId, nodeId);
  const deletions = childIds(operationId, count).map((id) =>
    settler.turns.run(id, async () => {
      const child = await records.find(id);
      if (child && !child.abandoned) await deleteRecord(parts, child, why);
    }),
  );
  await Promise.allSettled(deletions);
  await Promise.all(deletions);
  await records.closeFork(operationId);
}

async function abandonIfOpen(parts: Parts, operationId: string): Promise<void> {
  const open = await parts.records.openFork(operationId);
  if (open) await abandon(parts, operationId, open);
}

/** Clears up after a fork that a fault cut short. One that is under way is left alone. */
export async function clearFork(parts: Parts, operationId: string): Promise<void> {
  const { turns } = parts.settler;
  if (turns.busy(turnOf(operationId))) return;
  await turns.run(turnOf(operationId), () => abandonIfOpen(parts, operationId));
}

/** One capture and `count` restores. Either all the children start, or none is left. */
export function fork(
  parts: Parts,
  request: ParsedRequestOf<'sandbox.fork'>,
  caller: Caller,
): Promise<Sandbox[]> {
  const { bus, records, settler } = parts;
  const { operationId } = caller;
  const { count } = request;
  const ids = childIds(operationId, count);
  const from = forkPointOf(operationId);

  return settler.turns.run(turnOf(operationId), async () => {
    // Siblings must come from one moment, so a retry of an unfinished fork starts over.
    await abandonIfOpen(parts, operationId);
    const earlier = await Promise.all(
      ids.map((id) => settler.turns.run(id, () => earlierTry(parts, id))),
    );
    const made = earlier.flatMap((child) => (child && !child.abandoned ? [child.sandbox] : []));
    if (made.length > 0) return made;

    const parent = await capture(parts, request.id, caller, async (source, sandbox) => {
      const { nodeId } = sandbox;
      await Promise.all([
        records.beginFork(operationId, { nodeId, count }),
        bus.call(vmHostCalls.forkPoint, { ...source, ...from }, nodeId),
      ]);
      return sandbox;
    });
    const { id: parentId, project, nodeId, template, vcpus, memoryMib, diskMib } = parent;
    const { timeoutMs = parent.timeoutMs, onTimeout = parent.onTimeout } = request;
    const inherited = { parentId, project, nodeId, template, vcpus, memoryMib, diskMib };
    const birth = {
      ...inherited,
      onLost: parent.onLost,
      checkpointEveryMs: parent.checkpointEveryMs,
      timeoutMs,
      onTimeout,
      labels: request.labels ?? parent.labels,
    };
    const starts = ids.map((id, n) =>
      settler.turns.run(id, () =>
        launch(
          parts,
          { ...birth, id },
          { from: { ...from, originId: nodeId }, env: {}, abandoned: earlier[n] ?? null },
        ),
      ),
    );
    if ((await Promise.allSettled(starts)).every(({ status }) => status === 'fulfilled')) {
      await records.closeFork(operationId);
      dropForkPoint(parts, operationId, nodeId);
    } else {
      // The start's failure is the one to report, and upkeep finishes what this cannot.
      await abandon(parts, operationId, { nodeId, count }).catch(() => undefined);
    }
    return Promise.all(starts);
  });
}
