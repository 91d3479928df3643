import {
  derivedId,
  hasCode,
  OffshootError,
  randomId,
  snapshotStoreCalls,
  stateError,
  vmHostCalls,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
  type Template,
} from '@offshoot/contracts';
import { awaitStored, uploaded, whileUploading } from './durability';
import { isStored, withLatest } from './lineage';
import type { Parts } from './parts';
import { leaseOf, type SandboxRecord } from './record';
import { Conflict } from './records';
import { latestOf } from './sources';
import { requireHeard } from './transitions';

/**
 * Runs `work` on a running or paused sandbox. It need write no intent, since the node takes the
 * calls for one guest in turn: if another replica gets ahead, `work` runs again.
 */
export function capture<T>(
  { settler, records }: Parts,
  id: string,
  { project }: Caller,
  work: (record: SandboxRecord) => Promise<T>,
): Promise<T> {
  return settler.inTurn(project, id, async (record) => {
    const { sandbox } = record;
    if (sandbox.state !== 'running' && sandbox.state !== 'paused') {
      throw stateError(sandbox, 'running or paused');
    }
    try {
      return await work(record);
    } catch (error) {
      if (!hasCode(error, 'wrong_state', 'not_found')) throw error;
      // The node no longer has it as the record said, and the caller should hear what became of it.
      const found = await records.whenFree(id);
      const now = found && (await settler.settle(found)).sandbox;
      const same = (field: keyof Sandbox) => now?.[field] === sandbox[field];
      throw same('state') && same('epoch') ? error : new Conflict(id);
    }
  });
}

/** The node that can read the sandbox's guest, or else its latest snapshot. */
export async function makerFor(parts: Parts, record: SandboxRecord): Promise<string> {
  const { sandbox, snapshots } = record;
  if (sandbox.state === 'running') return (await requireHeard(parts, sandbox.nodeId)).id;
  const { from, needs } = await latestOf(parts, record, snapshots);
  if (!isStored(snapshots)) return from.originId;
  const ready = (await parts.nodes.all()).filter(({ status }) => status.state === 'ready');
  const maker = ready.find(({ id }) => id === needs.originId) ?? ready[0];
  if (!maker) throw new OffshootError('unavailable', 'no node is ready');
  return maker.id;
}

/** Of a running sandbox's guest, or else of its latest snapshot. In its turn. */
export async function makeTemplate(
  parts: Parts,
  record: SandboxRecord,
  as: { snapshotId: string; name: string },
): Promise<void> {
  const { id, state, volumes } = record.sandbox;
  if (volumes.length > 0) {
    const message = `sandbox ${id} has volumes, which no template or group may hold; fork it instead`;
    throw new OffshootError('wrong_state', message);
  }
  const pausedAs = state === 'running' ? null : (record.snapshots.latest?.id ?? null);
  const request = { ...leaseOf(record), pausedAs, ...as };
  await parts.bus.call(vmHostCalls.snapshot, request, await makerFor(parts, record));
}

export async function snapshot(
  parts: Parts,
  { id, name, durable }: ParsedRequestOf<'sandbox.snapshot'>,
  caller: Caller,
): Promise<Template> {
  const { bus } = parts;
  const snapshotId = derivedId(caller.operationId, 'snapshot');
  const find = () => bus.call(snapshotStoreCalls.find, { project: caller.project, template: name });
  const found = await find();
  // A built-in recipe yields its name to a project's own template.
  const taken = found?.assembled === undefined ? found : null;
  if (taken && taken.id !== snapshotId) {
    throw new OffshootError('already_exists', `there is already a template "${name}"`);
  }
  if (!taken) {
    await capture(parts, id, caller, (record) => makeTemplate(parts, record, { snapshotId, name }));
  }
  const made = async () => {
    const template = await find();
    if (template?.id === snapshotId) return template;
    throw new OffshootError('not_found', `template "${name}" was deleted as soon as it was made`);
  };
  if (!durable) return made();
  return whileUploading(parts, `template "${name}" is made`, async () => {
    const template = await made();
    if (template.durability === 'store' || template.nodeId === null) return template;
    await uploaded(parts, template.nodeId, snapshotId);
    return undefined;
  });
}

/** Takes a checkpoint of a running sandbox, in its turn. */
export async function checkpointRecord(parts: Parts, record: SandboxRecord, operationId?: string) {
  const { bus, records } = parts;
  const { nodeId } = record.sandbox;
  await requireHeard(parts, nodeId);
  const id = randomId();
  const intent = await records.save(record, { notes: { checkpointing: id } }, { hold: true });
  const request = { ...leaseOf(intent), snapshotId: id };
  const { at } = await bus
    .call(vmHostCalls.checkpoint, request, nodeId)
    .catch(async (error: unknown) => {
      // With no answer, the node may have made it, and a review will tell.
      if (!hasCode(error, 'unavailable')) {
        await records.save(intent, { notes: { checkpointing: null } });
      }
      throw error;
    });
  const snapshots = withLatest(intent.snapshots, { id, originId: nodeId, capturedAt: at });
  const notes = { snapshots, checkpointing: null, operationId: operationId ?? intent.operationId };
  return records.save(intent, { notes });
}

/** A paused sandbox is its own checkpoint. */
export async function checkpoint(
  parts: Parts,
  { id, durable }: ParsedRequestOf<'sandbox.checkpoint'>,
  caller: Caller,
): Promise<Sandbox> {
  const { operationId } = caller;
  const saved = await capture(parts, id, caller, async (record) =>
    record.sandbox.state === 'paused' || record.operationId === operationId
      ? record
      : checkpointRecord(parts, record, operationId),
  );
  return durable ? awaitStored(parts, saved, `sandbox ${id} has a checkpoint`) : saved.sandbox;
}
