import { setTimeout as sleep } from 'node:timers/promises';
import { hasGuest, type schedulerCalls } from '@offshoot/contracts';
import type { z } from 'zod';
import { saveSnapshots } from './durability';
import { unstored, withLatest, withStored, type Lineage } from './lineage';
import type { Parts } from './parts';
import { isAtRest, type SandboxRecord } from './record';

/** For the sandbox's turn. snapshot-store asks again if that was not enough. */
const TURN_WAIT_MS = 1000;

type Request = z.output<typeof schedulerCalls.review.request>;
type Verdict = z.input<typeof schedulerCalls.review.result>;
export type Listed = Request['snapshots'][number];

const epochOf = ({ manifest: { origin } }: Listed) => ('epoch' in origin ? origin.epoch : 0);

/** Whether a snapshot is of a later state than any that a rebuilt record knows. */
function isForgotten({ rebuilt, sandbox, snapshots }: SandboxRecord, listed: Listed): boolean {
  if (!rebuilt || sandbox.state === 'deleted') return false;
  const later = listed.manifest.createdAt > (snapshots.latest?.capturedAt ?? '');
  return epochOf(listed) > sandbox.epoch || (epochOf(listed) === sandbox.epoch && later);
}

/** The record's snapshots, with what the catalogue adds. The same object if that is nothing. */
export function learn(
  record: SandboxRecord,
  listed: Listed[],
  storedSteps: string[] = [],
): Lineage {
  let { snapshots } = record;
  for (const { manifest } of listed.filter(({ stored }) => stored)) {
    const { id, nodeId: originId, createdAt: capturedAt, vmm } = manifest;
    // Whoever asked for this checkpoint did not hear the answer.
    if (id === record.checkpointing) {
      const step = record.sandbox.step ?? undefined;
      snapshots = withLatest(snapshots, { id, originId, capturedAt, step });
    }
    snapshots = withStored(snapshots, id, vmm);
  }
  for (const { id } of unstored(snapshots)) {
    if (storedSteps.includes(id)) snapshots = withStored(snapshots, id);
  }
  return snapshots;
}

const names = ({ snapshots, checkpointing }: SandboxRecord, id: string) =>
  id === checkpointing || Object.values(snapshots).some((each) => each?.id === id);

/** Whether the record needs the snapshot, or may yet come to. */
export function isNeeded(record: SandboxRecord, listed: Listed): boolean {
  const { sandbox, loss } = record;
  const { id, origin } = listed.manifest;
  if (sandbox.state === 'deleted') return false;
  if (names(record, id) || isForgotten(record, listed)) return true;
  // A node pauses its guests unasked when it stops, and we hear of that later.
  const mayHavePaused = hasGuest(sandbox.state) || (sandbox.state === 'lost' && loss === 'silence');
  return origin.kind === 'pause' && mayHavePaused && epochOf(listed) === sandbox.epoch;
}

const newestForgotten = (record: SandboxRecord, listed: Listed[]) =>
  listed
    .filter((each) => !hasGuest(record.sandbox.state) && isForgotten(record, each))
    .sort(
      (a, b) => epochOf(a) - epochOf(b) || a.manifest.createdAt.localeCompare(b.manifest.createdAt),
    )
    .at(-1);

/** Enters what the catalogue says in the record, in the sandbox's turn. */
async function update(parts: Parts, record: SandboxRecord, request: Request) {
  const { snapshots: listed, storedSteps } = request;
  const forgotten = newestForgotten(record, listed);
  if (forgotten) {
    const { id, nodeId, createdAt: capturedAt, origin, diskOnly } = forgotten.manifest;
    record = await parts.records.save(record, {
      state: origin.kind === 'pause' ? 'paused' : 'lost',
      nodeId,
      epoch: epochOf(forgotten),
      notes: {
        snapshots: withLatest(record.snapshots, { id, originId: nodeId, capturedAt, diskOnly }),
      },
    });
  }
  let snapshots = learn(record, listed, storedSteps);
  if (await isStuck(parts, snapshots)) snapshots = { ...snapshots, uploading: null };
  if (record.checkpointing !== null && record.checkpointing === snapshots.latest?.id) {
    return parts.records.save(record, { notes: { snapshots, checkpointing: null } });
  }
  return saveSnapshots(parts, record, snapshots);
}

/** An upload from a dead node must give its place to one that can end. */
async function isStuck({ nodes }: Parts, { uploading, latest }: Lineage): Promise<boolean> {
  return !!uploading && uploading.originId !== latest?.originId && nodes.isDead(uploading.originId);
}

/** Notes which of a sandbox's snapshots are stored, and says which nobody can need any more. */
export async function review(parts: Parts, request: Request): Promise<Verdict> {
  const { records, settler, forks, steps } = parts;
  const { sandboxId, snapshots: listed, storedSteps, storing } = request;
  let record = await records.find(sandboxId);
  if (!record) {
    const again = !(await records.isWhole()) || (await parts.rebuild.restoreLate(sandboxId));
    return { sandbox: null, discard: [], again };
  }

  const isBehind = async (each: SandboxRecord) =>
    each.sandbox.state !== 'deleted' &&
    (learn(each, listed, storedSteps) !== each.snapshots ||
      newestForgotten(each, listed) !== undefined ||
      isStuck(parts, each.snapshots));
  if (await isBehind(record)) {
    const updating = settler.turn(sandboxId, async (found) =>
      found && isAtRest(found.sandbox.state) && (await isBehind(found))
        ? update(parts, found, request)
        : found,
    );
    record = (await Promise.race([updating, sleep(TURN_WAIT_MS, null)])) ?? record;
  }
  const known = record;
  const kept = known.sandbox.history ? await steps.kept(sandboxId) : new Map<string, number>();
  // A step is kept, then named by a rewind, and then no longer kept, so the record is read again.
  const later = kept.size > 0 ? await records.find(sandboxId) : null;
  // Read last: a fork pins only what the record or its history names at that moment.
  const pinned = await forks.pinned(sandboxId);
  const isGone = known.sandbox.state === 'deleted';
  const unneeded = [
    ...listed.filter((each) => !isNeeded(known, each)).map(({ manifest }) => manifest.id),
    ...storedSteps.filter((id) => isGone || !names(known, id)),
  ].filter((id) => !kept.has(id) && !(later && names(later, id)));
  const discard = unneeded.filter((id) => !pinned.includes(id));
  const checkpointing = listed.some(({ manifest }) => manifest.id === known.checkpointing);
  const again =
    discard.length < unneeded.length ||
    !isAtRest(record.sandbox.state) ||
    // No event follows a checkpoint.
    (checkpointing && record.sandbox.state === 'running') ||
    (await isBehind(record));
  const number = kept.get(storing ?? '');
  const [step] = number === undefined ? [] : await steps.read(sandboxId, [number]);
  return { sandbox: record.sandbox, discard, again, step };
}
