import {
  DEFAULT_VOLUME_MIB,
  derivedId,
  hasCode,
  hasGuest,
  mibOf,
  OffshootError,
  snapshotStoreCalls,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type StoredVolume,
  type Volume,
} from '@offshoot/contracts';
import { capture, makerFor } from './captures';
import { backToStored, isStored } from './lineage';
import type { Parts } from './parts';
import { leaseOf, type SandboxRecord } from './record';

type Listed = Omit<StoredVolume, 'layers'> & { storedBytes: number };

const listed = ({ layers, ...rest }: StoredVolume): Listed => ({
  ...rest,
  storedBytes: layers.reduce((sum, { fileBytes }) => sum + fileBytes, 0),
});

async function describe({ mounts }: Parts, of: Listed): Promise<Volume> {
  const { project, name, createdAt } = of;
  return {
    name,
    sizeMib: mibOf(of.sizeBytes),
    sizeBytes: of.storedBytes,
    createdAt,
    savedAt: of.saved?.at ?? null,
    ...(await mounts.holders(project, name)),
  };
}

/** A volume as the sandbox's guest has it, or else as its latest snapshot does. */
async function exported(parts: Parts, record: SandboxRecord, name: string) {
  const pausedAs = hasGuest(record.sandbox.state) ? null : (record.snapshots.latest?.id ?? null);
  const request = { ...leaseOf(record), pausedAs, name };
  return parts.bus.call(vmHostCalls.exportVolume, request, await makerFor(parts, record));
}

/** The record, with only the snapshots that can be had. A lost sandbox may have none. */
async function withinReach({ nodes }: Parts, record: SandboxRecord) {
  const { sandbox, snapshots, loss } = record;
  // A pause that was acknowledged may yet return with its node, and only its owner may give that up.
  if (sandbox.state !== 'lost' || loss === 'stranded') return record;
  if (!snapshots.latest) return undefined;
  if (isStored(snapshots) || !(await nodes.isDead(snapshots.latest.originId))) return record;
  return snapshots.stored ? { ...record, snapshots: backToStored(snapshots) } : undefined;
}

/** Makes what a sandbox wrote its volumes' own, in its turn, before it is deleted. */
export async function saveVolumes(parts: Parts, given: SandboxRecord): Promise<void> {
  const { id: sandboxId, project, volumes } = given.sandbox;
  const written = volumes.filter(({ mode }) => mode === 'write');
  const record = written.length > 0 && (await withinReach(parts, given));
  if (!record) return;
  for (const { name } of written) {
    try {
      const { volume, epoch, at } = await exported(parts, record, name);
      const stamp = { sandboxId, epoch, at };
      await parts.bus.call(snapshotStoreCalls.saveVolume, { project, volume, stamp });
    } catch (cause) {
      const { code, message } = OffshootError.from(cause);
      const advice = 'try again, or delete it with "discard"';
      throw new OffshootError(
        // The sandbox itself is still there.
        hasCode(cause, 'not_found') ? 'wrong_state' : code,
        `volume ${name} could not be saved, so sandbox ${sandboxId} is kept: ${message}; ${advice}`,
        { cause },
      );
    }
  }
}

export async function createVolume(
  parts: Parts,
  request: ParsedRequestOf<'volume.create'>,
  caller: Caller,
) {
  const { name, from, sizeMib = DEFAULT_VOLUME_MIB } = request;
  const { sizeBytes, layers } = from
    ? (
        await capture(parts, from.sandboxId, caller, (record) =>
          exported(parts, record, from.volume),
        )
      ).volume
    : { sizeBytes: sizeMib * 2 ** 20, layers: undefined };
  const id = derivedId(caller.operationId, 'volume');
  const volume = { id, project: caller.project, name, sizeBytes, layers };
  return describe(parts, listed(await parts.bus.call(snapshotStoreCalls.addVolume, volume)));
}

export const getVolume = async (parts: Parts, project: string, name: string) =>
  describe(parts, listed(await parts.bus.call(snapshotStoreCalls.volume, { project, name })));

export async function listVolumes(
  parts: Parts,
  project: string,
  page: ParsedRequestOf<'volume.list'>,
) {
  const { volumes, next } = await parts.bus.call(snapshotStoreCalls.volumes, { project, ...page });
  return { volumes: await Promise.all(volumes.map((each) => describe(parts, each))), next };
}

export async function deleteVolume(parts: Parts, project: string, name: string): Promise<Volume> {
  await parts.records.whole();
  const remove = () => parts.bus.call(snapshotStoreCalls.removeVolume, { project, name });
  return describe(parts, listed(await parts.mounts.whileUnused(project, name, remove)));
}
