import { OffshootError, type SnapshotAt, type VmmIdentity } from '@offshoot/contracts';
import { isStored, type Lineage } from './lineage';
import type { Parts } from './parts';
import { NoRoom, type Needs } from './placement';
import type { SandboxRecord } from './record';

/** A snapshot to start guests from, and what they need of their nodes. */
export interface Source {
  from: SnapshotAt;
  needs: Needs;
}

/** Until a snapshot is stored, every node reads it from its origin. Returns the origin's VMM. */
export async function requireOrigin({ nodes }: Parts, originId: string): Promise<VmmIdentity> {
  const origin = await nodes.find(originId);
  if (origin && origin.status.state !== 'down') return origin.status.vmm;
  throw new NoRoom('unavailable', `node ${originId}, which alone holds the snapshot, is down`);
}

/** The latest of a sandbox's snapshots. */
export async function latestOf(
  parts: Parts,
  { sandbox: { id, memoryMib }, warmKey }: SandboxRecord,
  snapshots: Lineage,
): Promise<Source> {
  const { latest, stored } = snapshots;
  if (!latest) throw new OffshootError('wrong_state', `sandbox ${id} has no snapshot`);
  const { originId } = latest;
  const vmm = isStored(snapshots) ? stored?.vmm : await requireOrigin(parts, originId);
  return {
    from: { snapshotId: latest.id, originId },
    needs: { memoryMib, warmKey, vmm, originId },
  };
}
