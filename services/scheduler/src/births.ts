import {
  bootableOf,
  derivedId,
  mibOf,
  OffshootError,
  snapshotStoreCalls,
  UNCONFINED,
  USUAL_INGRESS,
  warmKeyOf,
  type Bootable,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
  type Sizes,
  type SnapshotManifest,
} from '@offshoot/contracts';
import type { z } from 'zod';
import { amended } from './confine';
import { historyOf, withFirstStep } from './history/first-step';
import type { Parts } from './parts';
import type { Start } from './placer';
import { newRecord, type Birth, type SandboxRecord } from './record';
import { requireOrigin } from './sources';

type CreateRequest = ParsedRequestOf<'sandbox.create'>;
type Resolved = z.output<typeof snapshotStoreCalls.resolve.result>;

const UNRELATED = { parentId: null, parentStep: null, group: null };

const sizesOf = ({ shape, diskBytes }: Bootable | SnapshotManifest) => ({
  ...shape,
  diskMib: mibOf(diskBytes),
});

/** Starts a new sandbox, unless an earlier try of the same operation did. */
export function launch(
  parts: Parts,
  id: string,
  plan: () => Promise<{ birth: Omit<Birth, 'id'>; start: Omit<Start, 'intent'> }>,
  member: SandboxRecord['member'] = null,
): Promise<Sandbox> {
  const { settler, placer } = parts;
  return settler.turn(id, async (found) => {
    const earlier = found && (await settler.atRest(found));
    if (earlier && !earlier.abandoned) return (await withFirstStep(parts, earlier)).sandbox;
    const { birth, start } = await plan();
    const notes = { abandoned: false, warmKey: start.needs.warmKey, member };
    const intent = ({ sandbox }: SandboxRecord) =>
      ({ state: 'starting', epoch: sandbox.epoch + 1, cause: null, notes }) as const;
    const record = newRecord({ ...birth, id }, earlier, new Date());
    const started = await placer.start(record, { ...start, intent });
    return (await withFirstStep(parts, started)).sandbox;
  });
}

/** A snapshot fixes its guest's size. */
async function fromSnapshot(
  parts: Parts,
  { snapshot, stored }: { snapshot: SnapshotManifest; stored: boolean },
  request: Sizes,
) {
  const { id, nodeId: originId, vmm } = snapshot;
  const sizes = sizesOf(snapshot);
  for (const field of ['vcpus', 'memoryMib', 'diskMib'] as const) {
    if ((request[field] ?? sizes[field]) === sizes[field]) continue;
    const message = `${field}: the template is a snapshot, which fixes this at ${sizes[field]}`;
    throw new OffshootError('invalid_request', message);
  }
  if (!stored) await requireOrigin(parts, originId);
  const top = snapshot.disk.findLast(({ digest, own }) => digest && !own)?.digest;
  const needs = { memoryMib: sizes.memoryMib, warmKey: top ? warmKeyOf(top) : null, vmm, originId };
  return { sizes, needs, from: { snapshotId: id, originId } };
}

function fromImage(from: Bootable) {
  const top = from.image.layers.at(-1);
  const needs = { memoryMib: from.shape.memoryMib, warmKey: top ? warmKeyOf(top.digest) : null };
  return { sizes: sizesOf(from), needs, from };
}

/** What a template's guests start from, and what they need. */
export async function originOf(parts: Parts, source: Resolved, sizes: Sizes) {
  return 'image' in source
    ? fromImage(bootableOf(source.image, sizes, source.sizes))
    : fromSnapshot(parts, source, sizes);
}

export function create(parts: Parts, request: CreateRequest, caller: Caller): Promise<Sandbox> {
  const { template, diskMib, labels = {}, env = {}, secrets = [], volumes = [] } = request;
  const { timeoutMs, onTimeout, onLost, checkpointEveryMs, autoResume, diskOnlyOnTimeout } =
    request;
  const { project, operationId, quota, throwaway } = caller;
  const confines = amended({ ...UNCONFINED, secrets: [...new Set(secrets)] }, request);
  const policies = {
    timeoutMs,
    onTimeout,
    onLost,
    checkpointEveryMs,
    autoResume,
    diskOnlyOnTimeout,
    volumes,
    ingress: { ...USUAL_INGRESS, ...request.ingress },
    ...confines,
    history: historyOf(request.history, null),
  };
  return parts.queue.run(request.queueMs, (ticket) => {
    // Each try asks anew: what the name stood for before the wait may have been collected.
    const resolving = parts.bus.call(snapshotStoreCalls.resolve, { project, template, diskMib });
    // A retry that finds its sandbox never looks at this.
    resolving.catch(() => undefined);
    return launch(parts, derivedId(operationId, 'sandbox'), async () => {
      const source = await resolving;
      // Until the records are whole, nobody knows who has which volume.
      if (volumes.length > 0) await parts.records.whole();
      const { sizes, needs, from } = await originOf(parts, source, request);
      return {
        birth: { project, template, labels, throwaway, ...UNRELATED, ...sizes, ...policies },
        start: { needs, from, ticket, quota, clone: { env } },
      };
    });
  });
}
