import type { Bus } from '@offshoot/bus';
import { vmHostCalls, type LifecycleEvent, type SnapshotManifest } from '@offshoot/contracts';
import type { Catalogue } from './catalogue';

/**
 * Which of a sandbox's pause snapshots an event makes needless. Events may come late or twice, so
 * a snapshot from a later epoch than the event's is never among them.
 */
export function superseded(
  { type, sandbox }: LifecycleEvent,
  pauses: SnapshotManifest[],
): SnapshotManifest[] {
  if (type !== 'paused' && type !== 'deleted') return [];
  const kept = type === 'paused' ? sandbox.snapshotId : null;
  return pauses.filter(
    ({ id, origin }) => id !== kept && origin.kind === 'pause' && origin.epoch <= sandbox.epoch,
  );
}

/** Has nodes delete their discarded snapshots. A node that is away holds up only its own. */
export async function collect(catalogue: Catalogue, bus: Bus): Promise<void> {
  const failures = new Map<string, unknown>();
  for (const { id, nodeId } of catalogue.discarded()) {
    if (failures.has(nodeId)) continue;
    try {
      await bus.call(vmHostCalls.drop, { snapshotId: id }, nodeId);
      await catalogue.collected(id);
    } catch (error) {
      failures.set(nodeId, error);
    }
  }
  await catalogue.forgetOldDeletions(new Date());
  if (failures.size > 0) {
    const nodes = [...failures.keys()].join(', ');
    throw new AggregateError(failures.values(), `snapshots remain on ${nodes}`);
  }
}
