import {
  bootableOf,
  derivedId,
  mibOf,
  OffshootError,
  snapshotStoreCalls,
  vmHostCalls,
  type Bootable,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
  type SnapshotAt,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { Parts } from './parts';
import { leaseOf, newRecord, type Birth, type SandboxRecord } from './record';

type Origin = Bootable | SnapshotAt;
type CreateRequest = ParsedRequestOf<'sandbox.create'>;

const sizesOf = ({ shape, diskBytes }: Bootable | SnapshotManifest) => ({
  ...shape,
  diskMib: mibOf(diskBytes),
});

/** What an earlier try of the same operation left under this id, at rest. The caller has its turn. */
export async function earlierTry({ records, settler }: Parts, id: string) {
  const record = await records.find(id);
  return record && settler.atRest(record);
}

/** Starts a new sandbox. The caller has its turn. */
export function launch(
  { bus, records, nodes, settler }: Parts,
  birth: Birth,
  {
    from,
    env,
    abandoned,
  }: { from: Origin; env: Record<string, string>; abandoned: SandboxRecord | null },
): Promise<Sandbox> {
  const { nodeId, project } = birth;
  return nodes.counting(nodeId, async () => {
    const intent = await records.save(newRecord(birth, abandoned, new Date()));
    const start = { ...leaseOf(intent), project, from, clone: { env } };
    await settler.attempt(intent, () => bus.call(vmHostCalls.start, start, nodeId));
    return (await records.save(intent, { state: 'running' })).sandbox;
  });
}

/** A snapshot fixes its guest's size, and lives on one node. */
function placeSnapshot({ nodes }: Parts, snapshot: SnapshotManifest, request: CreateRequest) {
  const { id, nodeId } = snapshot;
  const sizes = sizesOf(snapshot);
  for (const field of ['vcpus', 'memoryMib', 'diskMib'] as const) {
    if ((request[field] ?? sizes[field]) === sizes[field]) continue;
    const message = `${field}: the template is a snapshot, which fixes this at ${sizes[field]}`;
    throw new OffshootError('invalid_request', message);
  }
  nodes.requireReady(nodeId);
  return { nodeId, sizes, from: { snapshotId: id, originId: nodeId } };
}

function placeImage({ nodes }: Parts, from: Bootable) {
  return { nodeId: nodes.pick(), sizes: sizesOf(from), from };
}

export function create(parts: Parts, request: CreateRequest, caller: Caller): Promise<Sandbox> {
  const { template, diskMib, timeoutMs, onTimeout, labels = {}, env = {} } = request;
  const { project } = caller;
  const id = derivedId(caller.operationId, 'sandbox');
  return parts.settler.turns.run(id, async () => {
    const earlier = await earlierTry(parts, id);
    if (earlier && !earlier.abandoned) return earlier.sandbox;
    const source = await parts.bus.call(snapshotStoreCalls.resolve, { project, template, diskMib });
    const { nodeId, sizes, from } =
      'image' in source
        ? placeImage(parts, bootableOf(source.image, request, source.sizes))
        : placeSnapshot(parts, source.snapshot, request);
    const birth = {
      id,
      project,
      nodeId,
      template,
      ...sizes,
      labels,
      timeoutMs,
      onTimeout,
      onLost: request.onLost,
      checkpointEveryMs: request.checkpointEveryMs,
    };
    return inSpan(
      'start on node',
      () => launch(parts, { ...birth, parentId: null }, { from, env, abandoned: earlier }),
      {
        attributes: { 'offshoot.sandbox.id': id, 'offshoot.node.id': nodeId },
      },
    );
  });
}
