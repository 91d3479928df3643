import type { Lease } from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import type { Parts } from './parts';
import { pauseRecord } from './transitions';

const parked = counter('offshoot.scheduler.parks', 'Sandboxes that were parked');

/** Parks a sandbox if it runs. With an `epoch`, only if that is still running, and still idle. */
export function park(parts: Parts, id: string, cause: string, epoch?: number): Promise<void> {
  const { settler } = parts;
  return settler.turn(id, async (found) => {
    const record = found && (await settler.atRest(found));
    if (record?.sandbox.state !== 'running') return;
    if (epoch !== undefined && epoch !== record.sandbox.epoch) return;
    const why = { cause, parked: true, notes: { moving: null, operationId: null } };
    const how = { ifIdle: epoch !== undefined };
    const after = await inSpan('scheduler.park', () => pauseRecord(parts, record, why, how));
    if (after.sandbox.parked) parked.add();
  });
}

/** Those that are no longer parked under these epochs. */
export async function woken({ records }: Parts, leases: Lease[]): Promise<string[]> {
  const found = await Promise.all(leases.map(({ sandboxId }) => records.find(sandboxId)));
  return leases
    .filter(({ epoch }, at) => !found[at]?.sandbox.parked || found[at].sandbox.epoch !== epoch)
    .map(({ sandboxId }) => sandboxId);
}
