import type { ListedExport } from '@offshoot/block-client';
import type { Lease } from '@offshoot/contracts';
import { reclaimVms, type VmmDriver } from '@offshoot/vmm';
import type { Host } from '../machine/host';
import type { Tenant } from '../roster';
import type { Snapshots } from '../storage/snapshots';
import { adoptMachine } from './adopt-machine';
import type { TenantFiles, TenantRecord } from './tenant-files';

export interface Heir {
  host: Host;
  driver: VmmDriver;
  runDir: string;
  snapshots: Snapshots;
  tenantFiles: TenantFiles;
  /** Why no guest can be adopted. */
  obstacle: string | undefined;
}

/** What became of the sandboxes that an earlier process ran. */
export interface Inheritance {
  /** Their guests have not been told anything yet. */
  tenants: Tenant[];
  losses: { lease: Lease; cause: string }[];
}

async function adoptOne(heir: Heir, record: TenantRecord, exports: Map<string, ListedExport>) {
  const { host, driver, obstacle } = heir;
  const { sandboxId, epoch, project, jailId, pid, vmm, spec, exportIds, memory } = record;
  if (obstacle) throw new Error(obstacle);
  if (vmm.name !== host.vmm.name) throw new Error(`the node no longer uses ${vmm.name}`);
  // Its slot would go on under rules that nobody could change.
  if (record.hasNetwork && !host.uplink.network)
    throw new Error('the node no longer has a network');
  const [disk, mapped] = [exports.get(exportIds.disk), exports.get(exportIds.memory)];
  const volumes = exportIds.volumes.flatMap((id) => exports.get(id) ?? []);
  if (!disk || !mapped || volumes.length < exportIds.volumes.length)
    throw new Error('blockd no longer serves its layers');
  const vm = await driver.adopt({ id: jailId, pid, shape: spec.shape, memory: mapped });
  const { confines, sequence, agentProtocol } = record;
  const legacy = { spec, vm, vmm, disk, mapped, memory, volumes, confines, agentProtocol };
  const machine = await adoptMachine(host, legacy);
  machine.confinement.broker(sandboxId, confines);
  return { sandboxId, epoch, project, sequence, machine };
}

/**
 * Takes over the guests that an earlier process left, and ends all else of it: pooled VMMs, builds,
 * starts that had not finished, and their exports. Their files go when collection starts.
 */
export async function adoptGuests(heir: Heir, records: TenantRecord[]): Promise<Inheritance> {
  const { host, runDir, snapshots, tenantFiles } = heir;
  const { blockd, log } = host;
  const exports = new Map((await blockd.list()).map((each) => [each.id, each]));
  const { tenants, losses }: Inheritance = { tenants: [], losses: [] };
  for (const record of records) {
    const lease = { sandboxId: record.sandboxId, epoch: record.epoch };
    // The crash came after its pause was written, and the guest has been stopped ever since.
    if (snapshots.pauseOf(lease)) continue;
    try {
      const tenant = await adoptOne(heir, record, exports);
      tenantFiles.follow(tenant);
      tenants.push(tenant);
    } catch (err) {
      log.warn({ err, ...lease }, 'a guest could not be adopted');
      const cause = `its node restarted, and could not keep it: ${(err as Error).message}`;
      losses.push({ lease, cause });
    }
  }

  // VMMs go first: a device cannot be removed while one has it open.
  const orphans = await reclaimVms(runDir, new Set(tenants.map(({ machine }) => machine.vm.id)));
  for (const { machine } of tenants) {
    for (const id of Object.values(machine.exportIds).flat()) exports.delete(id);
  }
  await Promise.all([...exports.keys()].map((id) => blockd.close(id)));
  if (records.length > 0) {
    const counts = { adopted: tenants.length, lost: losses.length, orphans };
    log.info(counts, 'took over from an earlier process');
  }
  return { tenants, losses };
}
