import { readdir, readFile, rename, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { confines, snapshotManifest, token, type LayerRef } from '@offshoot/contracts';
import { jailsIn } from '@offshoot/vmm';
import * as z from 'zod';
import type { Tenant } from '../roster';

const NAME = 'tenant';
const DRAFT = '.new';

/** A stored format. */
const tenantFile = z.object({
  version: z.literal(1),
  sandboxId: token,
  epoch: z.int(),
  project: token,
  pid: z.int(),
  vmm: snapshotManifest.shape.vmm,
  exportIds: z.object({
    disk: z.string(),
    memory: z.string(),
    volumes: z.array(z.string()).default([]),
  }),
  confines: confines.prefault({}),
  /** Of the sandbox's record, when those were set. */
  sequence: z.int().optional(),
  agentProtocol: z.int().default(0),
  hasNetwork: z.boolean().default(false),
  /** What the guest was started from. */
  spec: snapshotManifest
    .pick({
      shape: true,
      diskBytes: true,
      disk: true,
      memory: true,
      volumes: true,
      defaults: true,
      kernel: true,
      parentId: true,
      bootKey: true,
    } as const)
    .extend({ fromTemplate: z.boolean() }),
  /** The memory stack that its next capture builds on. */
  memory: snapshotManifest.shape.memory,
});
export type TenantRecord = z.infer<typeof tenantFile> & { jailId: string };

/**
 * What a later process needs in order to adopt each sandbox's guest, and cannot learn from blockd.
 * A file lies in its guest's jail, and goes with it. None is synced: no guest survives a power cut.
 */
export class TenantFiles {
  private readonly jailsDir: string;

  constructor(runDir: string) {
    this.jailsDir = jailsIn(runDir);
  }

  /** Writes a new tenant's file, and keeps it up to date. */
  enter(tenant: Tenant): Promise<void> {
    this.follow(tenant);
    // Half a file is as good as none, since the start has not been acknowledged.
    return this.write(tenant, tenant.machine.memory.refs, '');
  }

  follow(tenant: Tenant): void {
    tenant.machine.note = async (memory) => {
      await this.write(tenant, memory, DRAFT);
      await rename(this.pathOf(tenant) + DRAFT, this.pathOf(tenant));
    };
  }

  /** A jail with no file that this release can read holds no sandbox that it could adopt. */
  async readAll(): Promise<TenantRecord[]> {
    const records: TenantRecord[] = [];
    for (const jailId of await readdir(this.jailsDir).catch(orNone)) {
      const text = await readFile(join(this.jailsDir, jailId, NAME), 'utf8').catch(orNone);
      try {
        records.push({ ...tenantFile.parse(JSON.parse(String(text))), jailId });
      } catch {
        // Its VMM is ended as an orphan.
      }
    }
    return records;
  }

  private pathOf({ machine }: Tenant): string {
    return join(this.jailsDir, machine.vm.id, NAME);
  }

  private write(whole: Tenant, memory: LayerRef[], suffix: string): Promise<void> {
    const { machine, ...tenant } = whole;
    const { vm, vmm, exportIds, spec, agentProtocol, confinement } = machine;
    const file = {
      version: 1,
      ...tenant,
      pid: vm.pid,
      vmm,
      exportIds,
      spec,
      memory,

      agentProtocol,
      confines: confinement.confines,
      hasNetwork: confinement.slot !== undefined,
    };
    const text = JSON.stringify(tenantFile.parse(file));
    return writeFile(this.pathOf(whole) + suffix, text, { mode: 0o600 });
  }
}

/** Any other failure may pass, and must not cost a guest its life. */
function orNone(error: NodeJS.ErrnoException): never[] {
  if (error.code === 'ENOENT') return [];
  throw error;
}
