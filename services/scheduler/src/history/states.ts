import {
  OffshootError,
  snapshotStoreCalls,
  stateError,
  type Sandbox,
  type Step,
  type StoredStep,
} from '@offshoot/contracts';
import { isStored, type Lineage, type Saved } from '../lineage';
import type { Parts } from '../parts';
import type { SandboxRecord } from '../record';
import { latestOf, type Source } from '../sources';

export function requireHistory(sandbox: Sandbox): NonNullable<Sandbox['history']> {
  if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
  if (sandbox.history) return sandbox.history;
  const message = `sandbox ${sandbox.id} keeps no history; create or fork one with "history"`;
  throw new OffshootError('wrong_state', message);
}

export async function requireStep({ steps }: Parts, record: SandboxRecord, number: number) {
  const { sandbox, nextStep } = record;
  requireHistory(sandbox);
  const [step] = await steps.read(sandbox.id, [number]);
  if (step) return step;
  const why = number < nextStep ? 'it has been forgotten' : `its latest is ${nextStep - 1}`;
  throw new OffshootError('not_found', `sandbox ${sandbox.id} has no step ${number}: ${why}`);
}

export const publicStep = (
  { number, parent, at, command, cause }: StoredStep,
  durability: Step['durability'],
): Step => ({ number, parent, at, command, durability, cause });

/** The steps as callers see them. Only the catalogue knows what has become of their states. */
export async function described(parts: Parts, id: string, steps: StoredStep[]): Promise<Step[]> {
  const ids = steps.flatMap(({ snapshot }) => snapshot?.id ?? []);
  const [kept, durabilities] = await Promise.all([
    parts.steps.keeps(id, ids),
    parts.bus.call(snapshotStoreCalls.durability, ids),
  ]);
  let at = -1;
  return steps.map((step) => {
    if (!step.snapshot) return publicStep(step, null);
    at++;
    const durability = (kept[at] && durabilities[at]) || null;
    const cause = kept[at] ? 'its checkpoint has not ended' : 'it is older than "keepSteps" allows';
    return publicStep({ ...step, cause: durability ? null : cause }, durability);
  });
}

const savedOf = ({ number: step, snapshot }: StoredStep, number: number): Saved | null =>
  snapshot && { ...snapshot, step, number };

/** The latest of these steps whose state the object store has. */
async function lastStored(parts: Parts, id: string, numbers: Set<number>) {
  const kept = [...(await parts.steps.kept(id))].filter(([, number]) => numbers.has(number));
  const ids = kept.map(([snapshotId]) => snapshotId);
  const at = (await parts.bus.call(snapshotStoreCalls.durability, ids)).lastIndexOf('store');
  const number = kept[at]?.[1];
  return number === undefined ? undefined : (await parts.steps.read(id, [number]))[0];
}

/** A sandbox's snapshots as they are once it is back at a step. Fails if that has no state. */
export async function lineageAt(
  parts: Parts,
  record: SandboxRecord,
  number: number,
): Promise<Lineage> {
  const { id } = record.sandbox;
  const step = await requireStep(parts, record, number);
  const [{ durability, cause } = publicStep(step, null)] = await described(parts, id, [step]);
  if (!durability) {
    throw new OffshootError('not_found', `step ${number} of sandbox ${id} has no state: ${cause}`);
  }
  // A pause for the rewind may come between.
  const rank = (record.snapshots.latest?.number ?? 0) + 2;
  const latest = savedOf(step, rank);
  if (durability === 'store') return { latest, uploading: null, stored: latest };
  const ancestor = await lastStored(parts, id, new Set(await parts.steps.lineTo(id, number)));
  return { latest, uploading: null, stored: ancestor ? savedOf(ancestor, 0) : null };
}

export async function sourceOfStep(
  parts: Parts,
  record: SandboxRecord,
  number: number,
): Promise<Source> {
  return latestOf(parts, record, await lineageAt(parts, record, number));
}

/** A record follows two uploads at a time, so a later step than its `stored` may have arrived. */
export async function withLastDurableStep(parts: Parts, record: SandboxRecord): Promise<Lineage> {
  const { sandbox, snapshots, nextStep, branchedAt } = record;
  if (!sandbox.history || isStored(snapshots)) return snapshots;
  const first = Math.max(branchedAt, (snapshots.stored?.step ?? -1) + 1);
  const later = Array.from({ length: nextStep - first }, (_, n) => first + n);
  const step = await lastStored(parts, sandbox.id, new Set(later));
  if (!step) return snapshots;
  const stored = savedOf(step, snapshots.stored?.number ?? 0);
  const isPast = (snapshots.latest?.step ?? -1) < step.number;
  return { latest: isPast ? stored : snapshots.latest, uploading: null, stored };
}
