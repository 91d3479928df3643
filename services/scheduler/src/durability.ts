import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, OffshootError, stateError, vmHostCalls, type Sandbox } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import { publicFields, unstored, withStored, type Lineage } from './lineage';
import type { Parts } from './parts';
import type { SandboxRecord } from './record';

/** Between two of these, the waiter looks whether its wait still makes sense. */
const WAIT_STEP_MS = 5000;
const RETRY_MS = 200;

/**
 * Repeats `step` until it has a result, for as long as a request may wait for an upload. `done`
 * says what has happened all the same.
 */
export function whileUploading<T>(
  { limits }: Parts,
  done: string,
  step: () => Promise<T | undefined>,
): Promise<T> {
  return inSpan('await upload', async () => {
    const deadline = performance.now() + limits.uploadWaitMs;
    do {
      const result = await step();
      if (result !== undefined) return result;
    } while (performance.now() < deadline);
    const message = `${done}, but the object store does not have its snapshot yet; the upload goes on`;
    throw new OffshootError('unavailable', message);
  });
}

/** Waits a little for a node to upload a snapshot, or all that it has. True if it has. */
export async function uploaded({ bus }: Parts, nodeId: string, snapshotId?: string) {
  try {
    await bus.call(vmHostCalls.awaitUpload, { snapshotId, waitMs: WAIT_STEP_MS }, nodeId);
    return true;
  } catch (error) {
    // A snapshot that is not found has been displaced by a later one.
    if (!hasCode(error, 'unavailable', 'not_found')) throw error;
    await sleep(RETRY_MS);
    return false;
  }
}

/** Saves what has been learnt of a sandbox's snapshots. A pause that is stored is not stranded. */
export async function saveSnapshots(
  { records, settler }: Parts,
  record: SandboxRecord,
  snapshots: Lineage,
): Promise<SandboxRecord> {
  if (snapshots === record.snapshots) return record;
  const saved = await records.save(record, { notes: { snapshots } });
  const stranded = saved.sandbox.state === 'lost' && saved.loss === 'stranded';
  return stranded ? settler.settle(saved) : saved;
}

/** Waits, outside the turn, until the store has the latest snapshot of `asOf` or one after it. */
export function awaitStored(parts: Parts, asOf: SandboxRecord, done: string): Promise<Sandbox> {
  const { records, nodes, settler } = parts;
  const { project, id } = asOf.sandbox;
  const wanted = asOf.snapshots.latest?.number ?? 0;
  return whileUploading(parts, done, async () => {
    const { sandbox, snapshots } = await records.get(project, id);
    const kept = [snapshots.stored, ...unstored(snapshots)].find(
      (each) => each && each.number >= wanted,
    );
    const rewoundTo = sandbox.recovery?.count !== asOf.sandbox.recovery?.count && sandbox.recovery;
    if (!kept || (rewoundTo && rewoundTo.capturedAt !== asOf.snapshots.latest?.capturedAt)) {
      const message = `sandbox ${id} was lost, and taken back to an earlier state`;
      throw new OffshootError('sandbox_lost', message);
    }
    if (kept === snapshots.stored) {
      if (sandbox.durability === 'store' && sandbox.state === asOf.sandbox.state) return sandbox;
      return { ...asOf.sandbox, ...publicFields({ latest: kept, stored: kept, uploading: null }) };
    }
    if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
    if (await uploaded(parts, kept.originId, kept.id)) {
      const vmm = (await nodes.find(kept.originId))?.status.vmm;
      await settler.inTurn(project, id, (record) =>
        saveSnapshots(parts, record, withStored(record.snapshots, kept.id, vmm)),
      );
    } else if (sandbox.state === 'lost' && (await nodes.isDead(kept.originId))) {
      throw stateError(sandbox, 'there');
    }
    return undefined;
  });
}
