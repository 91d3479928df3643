import {
  DEFAULT_SHAPE,
  derivedId,
  OffshootError,
  snapshotStoreCalls,
  vmHostCalls,
  type Caller,
  type Image,
  type ParsedRequestOf,
  type Sandbox,
  type Shape,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { Parts } from './parts';
import { leaseOf, newRecord, type Birth, type SandboxRecord } from './record';

type Origin = { image: Image; shape: Shape } | { snapshotId: string };
type CreateRequest = ParsedRequestOf<'sandbox.create'>;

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
  const { id, nodeId, shape } = snapshot;
  for (const field of ['vcpus', 'memoryMib'] as const) {
    if ((request[field] ?? shape[field]) === shape[field]) continue;
    const message = `${field}: the template is a snapshot, which fixes this at ${shape[field]}`;
    throw new OffshootError('invalid_request', message);
  }
  nodes.requireReady(nodeId);
  return { nodeId, shape, from: { snapshotId: id } };
}

function placeImage({ nodes }: Parts, image: Image, request: CreateRequest) {
  const { vcpus = DEFAULT_SHAPE.vcpus, memoryMib = DEFAULT_SHAPE.memoryMib } = request;
  const shape = { vcpus, memoryMib };
  return { nodeId: nodes.pick(), shape, from: { image, shape } };
}

export function create(parts: Parts, request: CreateRequest, caller: Caller): Promise<Sandbox> {
  const { template, timeoutMs, onTimeout, labels = {}, env = {} } = request;
  const { project } = caller;
  const id = derivedId(caller.operationId, 'sandbox');
  return parts.settler.turns.run(id, async () => {
    const earlier = await earlierTry(parts, id);
    if (earlier && !earlier.abandoned) return earlier.sandbox;
    const source = await parts.bus.call(snapshotStoreCalls.resolve, { project, template });
    const { nodeId, shape, from } =
      'image' in source
        ? placeImage(parts, source.image, request)
        : placeSnapshot(parts, source.snapshot, request);
    const birth = { id, project, nodeId, template, ...shape, labels, timeoutMs, onTimeout };
    return inSpan(
      'start on node',
      () => launch(parts, { ...birth, parentId: null }, { from, env, abandoned: earlier }),
      {
        attributes: { 'offshoot.sandbox.id': id, 'offshoot.node.id': nodeId },
      },
    );
  });
}
