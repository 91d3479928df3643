import { isBrokered, type vmHostCalls } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { z } from 'zod';
import type { TenantFiles } from './adoption/tenant-files';
import { trust, TRUST_VARIABLES } from './egress/trust';
import type { Host } from './machine/host';
import type { MachineSpec } from './machine/machine';
import { isTemplate, restore } from './machine/restore';
import type { Berths } from './pool/berths';
import type { WarmGuests } from './pool/warm-guests';
import type { Roster } from './roster';
import type { Snapshot } from './storage/device-state';
import type { Volumes } from './volumes';
import type { WarmImages } from './warm-images';

export type StartRequest = z.output<typeof vmHostCalls.start.request>;

export interface MoveInParts {
  host: Host;
  roster: Roster;
  tenantFiles: TenantFiles;
  volumes: Volumes;
  warmImages: WarmImages;
  berths: Berths;
  warmGuests: WarmGuests;
  /** The authority that a sandbox with secrets must trust. */
  authorityOf(sandboxId: string): Promise<string>;
}

/** Gives a sandbox a guest of this snapshot, by the quickest way that is ready, and enters it in the roster. */
export async function moveIn(
  parts: MoveInParts,
  request: StartRequest,
  snapshot: Snapshot,
  checkLease: () => void,
) {
  const { host, roster, warmImages, tenantFiles, berths, warmGuests } = parts;
  const { sandboxId, epoch, project, clone, confines } = request;
  const { manifest } = snapshot;
  // A fork's child has its parent's files and variables.

  const needsTrust = isTemplate(manifest) && isBrokered(confines);
  const [volumes, authority] = await Promise.all([
    parts.volumes.resolve(project, request.volumes, manifest),
    needsTrust && parts.authorityOf(sandboxId),
  ]);
  const env = { ...(needsTrust && TRUST_VARIABLES), ...clone?.env };
  checkLease();
  const [terms, named] = [{ sandboxId, confines }, clone && { ...clone, sandboxId, env }];
  const berthFor = (spec: MachineSpec) => berths.take(spec, request.together);
  const machine =
    (named && volumes.length === 0 ? await warmGuests.take(snapshot, named, terms) : undefined) ??
    (await restore(host, snapshot, named, { terms, volumes, berthFor }));
  const tenant = { sandboxId, epoch, project, machine };
  try {
    if (authority) await inSpan('trust authority', () => trust(machine.guest, authority));
    await tenantFiles.enter(tenant);
    checkLease();
  } catch (error) {
    await machine.destroy();
    throw error;
  }
  roster.add(tenant);
  warmImages.note(snapshot.manifest.disk);
}
