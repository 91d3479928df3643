import type { CaptureSource, Lease, SnapshotOrigin } from '@offshoot/contracts';
import type { Catalogue } from './catalogue';
import { capture } from './machine/capture';
import type { Host } from './machine/host';
import type { Machine } from './machine/machine';
import type { Roster } from './roster';
import type { Sharing } from './sharing';
import type { Snapshot } from './storage/device-state';
import type { Snapshots } from './storage/snapshots';

type SandboxOrigin = (of: Lease & { project: string }) => SnapshotOrigin;

export interface CopyParts {
  host: Host;
  roster: Roster;
  snapshots: Snapshots;
  catalogue: Catalogue;
  sharing: Sharing;
}

/** Makes a lasting snapshot, enters it in the catalogue, and has it uploaded. */
export async function save(
  parts: CopyParts,
  source: CaptureSource,
  id: string,
  originOf: SandboxOrigin,
) {
  const { snapshots, catalogue, sharing } = parts;
  // A retry finds the snapshot that the first try made.
  if (!snapshots.find(id)) await copy(parts, source, id, originOf);
  return snapshots.use(id, async ({ manifest }) => {
    await catalogue.enter(manifest).finally(() => sharing.uploader.add(id));
    return manifest;
  });
}

/** Makes snapshot `id` of a guest that goes on, or of a paused one, whose layers it shares. */
export async function copy(
  parts: CopyParts,
  source: CaptureSource,
  id: string,
  originOf: SandboxOrigin,
): Promise<void> {
  const { host, roster, snapshots, sharing } = parts;
  const { sandboxId, epoch, pausedAs } = source;
  if (pausedAs === null) {
    const { project, machine } = roster.require(source);
    const origin = originOf({ project, sandboxId, epoch });
    if (origin.kind !== 'fork') await standAlone(parts, machine);
    const keep = (snapshot: Snapshot) => snapshots.keep(snapshot);
    await host.pool.quietly(() => capture(machine, { id, origin, final: false, keep }));
    return;
  }
  await sharing.sources.use({ snapshotId: pausedAs }, ({ manifest, deviceState }) => {
    if (manifest.origin.kind === 'boot') throw new Error(`${pausedAs} is no sandbox's`);
    const origin = originOf({ project: manifest.origin.project, sandboxId, epoch });
    const createdAt = new Date().toISOString();
    const copied = {
      ...manifest,
      id,
      origin,
      parentId: pausedAs,
      nodeId: host.nodeId,
      createdAt,
    };
    return snapshots.keep({ manifest: copied, deviceState });
  });
}

/** An acknowledged snapshot must not need another node, which this guest may be reading from. */
export function standAlone(parts: CopyParts, { disks, memory }: Machine): Promise<void> {
  return parts.sharing.loans.settle([...disks.flatMap(({ stack }) => stack.refs), ...memory.refs]);
}
