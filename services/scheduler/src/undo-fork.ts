import {
  derivedId,
  forwarded,
  hasGuest,
  ignoring,
  randomId,
  vmHostCalls,
} from '@offshoot/contracts';
import { allEnded } from '@offshoot/service';
import type { OpenFork } from './open-forks';
import type { Parts } from './parts';

export const childIds = (operationId: string, count: number) =>
  Array.from({ length: count }, (_, n) => derivedId(operationId, `child ${n}`));

export function dropForkPoint({ bus }: Parts, { forkPointId: snapshotId, nodeId }: OpenFork): void {
  // If this fails, the node drops the fork point by itself later.
  if (snapshotId) bus.call(vmHostCalls.drop, { snapshotId }, nodeId).catch(() => undefined);
}

/** Deletes the template that was made for a group, if it is there. */
export async function dropTemplate({ bus }: Parts, project: string, name: string | null) {
  if (name === null) return;
  const caller = { project, operationId: randomId() };
  await bus
    .call(forwarded['template.delete'], { caller, request: { name } })
    .catch(ignoring('not_found'));
}

/** Returns once each child's guest is known to have ended, because a retry uses the same ids. */
export async function deleteChildren({ records, settler }: Parts, open: OpenFork): Promise<void> {
  const cause = open.group ? 'its group did not start whole' : 'its fork failed';
  const why = { cause, notes: { abandoned: true } };
  const deletions = childIds(open.operationId, open.count).map((id) =>
    settler.turn(id, async (child) => {
      if (!child || (child.abandoned && child.sandbox.state === 'deleted')) return;
      const state = hasGuest(child.sandbox.state) ? 'deleting' : 'deleted';
      await settler.settle(await records.save(child, { ...why, state }, { ifFork: open }));
    }),
  );
  await allEnded(deletions);
}

/** Deletes what there is of a fork that did not complete. It stays open until that is done. */
export async function abandon(parts: Parts, open: OpenFork): Promise<void> {
  dropForkPoint(parts, open);
  try {
    await deleteChildren(parts, open);
    if (open.group) await dropTemplate(parts, open.group.project, open.group.ownTemplate);
    await parts.forks.close(open);
  } catch (error) {
    parts.forks.leave(open);
    throw error;
  }
}

/** Undoes a fork that a fault cut short. False if another replica is at work on it. */
export async function abandonIfOpen(parts: Parts, operationId: string): Promise<boolean> {
  const open = await parts.forks.takeOver(operationId);
  if (open && open !== 'held') await abandon(parts, open);
  return open !== 'held';
}

/** Clears up after a fork that a fault cut short. One that is under way is left alone. */
export async function clearFork(parts: Parts, operationId: string): Promise<void> {
  const { turns } = parts.forks;
  if (!turns.busy(operationId))
    await turns.run(operationId, () => abandonIfOpen(parts, operationId));
}
