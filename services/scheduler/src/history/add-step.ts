import {
  hasCode,
  OffshootError,
  randomId,
  vmHostCalls,
  type schedulerCalls,
  type Step,
  type StoredStep,
} from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import type { z } from 'zod';
import { withLatest } from '../lineage';
import type { Parts } from '../parts';
import { leaseOf, type SandboxRecord } from '../record';
import { described, publicStep, requireHistory } from './states';

type Request = z.output<typeof schedulerCalls.addStep.request>;
type Added = { record: SandboxRecord; step: Step; failure?: OffshootError };

const added = counter(
  'offshoot.scheduler.steps',
  'Steps of histories, by whether they have a state',
);

/** Makes the checkpoint that the record and its step name already. Safe to repeat. */
async function takeState(parts: Parts, intent: SandboxRecord, step: StoredStep): Promise<Added> {
  const { bus, records, steps } = parts;
  const { id, nodeId } = intent.sandbox;
  const { snapshot } = step;
  if (!snapshot) throw new Error('the step names no snapshot');
  const request = { ...leaseOf(intent), snapshotId: snapshot.id };
  const failure = await bus.call(vmHostCalls.checkpoint, request, nodeId).then(
    () => undefined,
    (error: unknown) => OffshootError.from(error),
  );
  added.add(1, { state: failure ? 'none' : 'kept' });
  if (!failure) {
    const snapshots = withLatest(intent.snapshots, { ...snapshot, step: step.number });
    const along = [steps.retaining(id, requireHistory(intent.sandbox).keepSteps)];
    const change = { notes: { snapshots, checkpointing: null } };
    return {
      record: await records.save(intent, change, { along }),
      step: publicStep(step, 'node'),
    };
  }
  const bare = { ...step, snapshot: null, cause: failure.message };
  // With no answer, the node may have made it, and the catalogue will tell.
  if (hasCode(failure, 'unavailable'))
    return { record: intent, step: publicStep(bare, null), failure };
  const along = [...steps.writing(id, bare), steps.abandoning(id, snapshot.id)];
  const record = await records.save(intent, { notes: { checkpointing: null } }, { along });
  return { record, step: publicStep(bare, null), failure };
}

/** What is to hold a step's state: a new checkpoint, or the pause of a sandbox that has just stopped. */
async function stateFor(
  { nodes }: Parts,
  { sandbox, snapshots }: SandboxRecord,
): Promise<Pick<StoredStep, 'snapshot' | 'cause'>> {
  const { state, nodeId: originId } = sandbox;
  const node = await nodes.find(originId);
  if (state === 'paused' && snapshots.latest) {
    const { id, originId, capturedAt, diskOnly } = snapshots.latest;
    const vmm = snapshots.stored?.id === id ? snapshots.stored.vmm : node?.status.vmm;
    return { snapshot: { id, originId, capturedAt, diskOnly, vmm }, cause: null };
  }
  if (state !== 'running') return { snapshot: null, cause: `the sandbox was ${state}` };
  if (!node || node.silent) return { snapshot: null, cause: `node ${originId} did not answer` };
  const capturedAt = new Date().toISOString();
  return { snapshot: { id: randomId(), originId, capturedAt, vmm: node.status.vmm }, cause: null };
}

/** Adds the next step, in the sandbox's turn. The step is written first, so that it is never lost. */
export async function addStepTo(
  parts: Parts,
  record: SandboxRecord,
  { key, command, refusal }: Pick<Request, 'key' | 'command' | 'refusal'>,
): Promise<Added> {
  const { records, steps } = parts;
  const { sandbox, snapshots, nextStep: number } = record;
  const { id, state, step: parent } = sandbox;
  const held =
    refusal === null ? await stateFor(parts, record) : { snapshot: null, cause: refusal };
  const at = new Date().toISOString();
  const step: StoredStep = { version: 1, number, parent, at, command, ...held };
  const along = await steps.adding(id, step, key);
  const notes = { nextStep: number + 1 };
  if (step.snapshot && state === 'running') {
    const change = { step: number, notes: { ...notes, checkpointing: step.snapshot.id } };
    return takeState(parts, await records.save(record, change, { along, hold: true }), step);
  }
  added.add(1, { state: step.snapshot ? 'kept' : 'none' });
  const { latest } = snapshots;
  const marked = step.snapshot && latest ? { ...latest, step: number } : latest;
  const change = { step: number, notes: { ...notes, snapshots: { ...snapshots, latest: marked } } };
  along.push(steps.retaining(id, requireHistory(sandbox).keepSteps));
  const saved = await records.save(record, change, { along });
  return { record: saved, step: publicStep(step, step.snapshot && sandbox.durability) };
}

export function addStep(parts: Parts, request: Request): Promise<Step> {
  const { project, id, key, sinceMs } = request;
  const sinceAt = new Date(Date.now() - sinceMs).toISOString();
  const work = async (record: SandboxRecord) => {
    const { sandbox, checkpointing, rewoundAt } = record;
    requireHistory(sandbox);
    const earlier = await parts.steps.find(id, key);
    if (earlier?.snapshot?.id === checkpointing && sandbox.state === 'running') {
      return (await takeState(parts, record, earlier)).step;
    }
    const [made] = earlier ? await described(parts, id, [earlier]) : [];
    if (made) return made;
    if (rewoundAt !== null && rewoundAt > sinceAt) {
      throw new OffshootError('wrong_state', `sandbox ${id} was taken back to an earlier state`);
    }
    return (await addStepTo(parts, record, request)).step;
  };
  return inSpan('scheduler.step', () => parts.settler.inTurn(project, id, work));
}
