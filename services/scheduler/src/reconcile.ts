import { hasGuest, vmHostCalls, type Lease } from '@offshoot/contracts';
import { allEnded } from '@offshoot/service';
import type { Parts } from './parts';
import { accountsFor, type SandboxRecord } from './record';
import { Conflict } from './records';

/** Whether the guest went on from the snapshot that its record was rebuilt from. */
function outlivedRecord({ rebuilt, sandbox }: SandboxRecord, { epoch }: Lease): boolean {
  if (!rebuilt || hasGuest(sandbox.state) || sandbox.state === 'deleted') return false;
  return epoch > sandbox.epoch || (epoch === sandbox.epoch && sandbox.state === 'lost');
}

/**
 * Whether a guest that a node has should live. It takes no turn: the write that takes back a lost
 * sandbox and the one that recovers it elsewhere are on the same condition, so only one succeeds.
 */
async function claim(parts: Parts, nodeId: string, lease: Lease): Promise<boolean> {
  const { records } = parts;
  const { sandboxId, epoch } = lease;
  for (;;) {
    const find = () => records.find(sandboxId);
    const record = (await find()) ?? (await records.whole().then(find));
    if (!record) return false;
    const own = accountsFor(record, nodeId, lease);
    if (own && record.sandbox.state !== 'lost') return true;
    if (!own && !outlivedRecord(record, lease)) return false;
    try {
      await records.save(record, { state: 'running', nodeId, epoch, notes: { rebuilt: false } });
      return true;
    } catch (error) {
      if (!(error instanceof Conflict)) throw error;
    }
  }
}

/** Which of a node's frozen guests may go on. */
export async function confirm(parts: Parts, nodeId: string, leases: Lease[]): Promise<string[]> {
  const kept = await Promise.all(leases.map((lease) => claim(parts, nodeId, lease)));
  return leases.filter((_, n) => kept[n]).map(({ sandboxId }) => sandboxId);
}

/** Ends any guest of a node that no record accounts for, and checks the records that have none. */
export async function reconcile(parts: Parts, nodeId: string): Promise<void> {
  const { bus, records, settler } = parts;
  const ids = await records.dependentsOf(nodeId);
  const leases = await bus.call(vmHostCalls.leases, {}, nodeId);
  const unchecked = new Set(ids);
  const judge = async (lease: Lease) => {
    const record = await records.find(lease.sandboxId);
    if (record && accountsFor(record, nodeId, lease)) {
      // A lost one's guest is frozen, and only its node can say when it runs again.
      if (record.sandbox.state !== 'lost') unchecked.delete(lease.sandboxId);
    } else if (!(await claim(parts, nodeId, lease))) {
      await bus.call(vmHostCalls.destroy, lease, nodeId);
    }
  };
  await allEnded(leases.map(judge));
  await allEnded([...unchecked].map((id) => settler.check(id)));
}

/** Settles every record that depended on a dead node. */
export async function mourn({ records, settler }: Parts, nodeId: string): Promise<void> {
  await allEnded((await records.dependentsOf(nodeId)).map((id) => settler.check(id)));
}
