import { type Confines, type LifecycleEvent, type Sandbox } from '@offshoot/contracts';
import { deadlineAfter } from './deadline';
import { publicFields } from './lineage';
import { isAtRest, type Notes, type SandboxRecord } from './record';

/** A guest that ran for this long was not in a crash loop. */
const STEADY_RUN_MS = 60_000;

const FIRST_BACK_OFF_MS = 1000;

const LONGEST_BACK_OFF_MS = 300_000;

type Settable =
  | 'state'
  | 'nodeId'
  | 'epoch'
  | 'cause'
  | 'timeoutMs'
  | 'onTimeout'
  | 'publicPorts'
  | 'step'
  | 'parked'
  | 'startTraceId'
  | keyof Confines;

export type Change = Partial<Pick<Sandbox, Settable>> & {
  notes?: Partial<Notes>;
  /** When the guest stopped, if that was earlier than now. */
  stoppedAt?: string;
  /** Counts the timeout from now, although the run goes on. */
  restartTimeout?: boolean;
  /** Announces nothing. */
  quiet?: boolean;
};

/** Makes what a resume promised true. */
function completeResume(record: SandboxRecord, cause: string | null): void {
  const { sandbox, resuming } = record;
  if (!resuming) return;
  const { updatedAt: at, recovery } = sandbox;
  record.snapshots = resuming.snapshots ?? record.snapshots;
  sandbox.timeoutMs = resuming.timeoutMs;
  record.confining = false;
  if (resuming.replaces && !record.member?.engaged) return;
  // A guest that boots has forgotten its commands too.
  const goesBack = resuming.rewinds || resuming.step !== undefined;
  if (goesBack || record.snapshots.latest?.diskOnly) record.rewoundAt = at;
  if (goesBack) {
    sandbox.step = record.snapshots.latest?.step ?? sandbox.step;
    record.branchedAt = record.nextStep;
  }
  if (resuming.replaces && sandbox.group) {
    sandbox.group = { ...sandbox.group, replaced: sandbox.group.replaced + 1 };
    sandbox.step &&= 0;
  }
  if (!resuming.rewinds) return;
  const capturedAt = record.snapshots.latest?.capturedAt ?? sandbox.createdAt;
  const count = (recovery?.count ?? 0) + 1;
  sandbox.recovery = { count, at, capturedAt, cause: cause ?? 'it was lost' };
}

/** Sets when the next periodic checkpoint or recovery is due. */
function schedule(before: SandboxRecord, record: SandboxRecord, nowMs: number): void {
  const { state, checkpointEveryMs } = record.sandbox;
  if (state === 'running' && (!before.run || before.checkpointing !== record.checkpointing)) {
    record.dueMs = nowMs + (checkpointEveryMs ?? 0);
  } else if (state === 'lost' && before.sandbox.state !== 'lost') {
    const steady = before.run && nowMs - Date.parse(before.run.startedAt) > STEADY_RUN_MS;
    const setbacks = steady ? 0 : before.setbacks;
    const backOffMs = setbacks === 0 ? 0 : FIRST_BACK_OFF_MS * 2 ** (setbacks - 1);
    record.dueMs = nowMs + Math.min(backOffMs, LONGEST_BACK_OFF_MS);
    record.setbacks = setbacks + 1;
  }
}

/** The record after a change, and the event that announces it, if any. */
export function applyChange(
  before: SandboxRecord,
  { notes, stoppedAt, restartTimeout, quiet, ...fields }: Change,
  now: Date,
): { record: SandboxRecord; event: LifecycleEvent | null } {
  const updatedAt = now.toISOString();
  const next = { ...before.sandbox, ...fields, sequence: before.sandbox.sequence + 1, updatedAt };
  const record = { ...before, ...notes, sandbox: next };
  const { state } = next;
  let { run } = before;
  const freshDeadline = () => deadlineAfter(next.timeoutMs, now.getTime());

  if (state === 'running') {
    completeResume(record, before.sandbox.cause);
    if ((run === null && !record.resuming?.keepsDeadline) || restartTimeout) {
      next.deadline = record.moving ? record.moving.deadline : freshDeadline();
    }
    next.parked = false;
    if (before.sandbox.state !== 'running') next.cause = fields.cause ?? null;
    record.run = run ??= { number: next.sequence, startedAt: updatedAt, endedAt: null };
    record.moving = null;
  } else if (isAtRest(state)) {
    // It ran, and its node paused it, before the end of the resume was heard of.
    if (state === 'paused' && notes?.snapshots) {
      completeResume(record, before.sandbox.cause);
      record.snapshots = notes.snapshots;
    }
    // Nobody asked for that pause, so the sandbox goes on when it can, as after a move.
    if (next.parked && notes?.loss === 'stranded') record.moving = { deadline: next.deadline };
    next.parked &&= state === 'paused';
    if (!next.parked) next.deadline = null;
    else if (restartTimeout) next.deadline = freshDeadline();
    // The node's clock may be behind ours, and a run never ends before it began.
    const endedAt = stoppedAt ?? updatedAt;
    if (run) run = { ...run, endedAt: endedAt > run.startedAt ? endedAt : run.startedAt };
    record.run = null;
    if (state !== 'lost') record.checkpointing = null;
  }
  if (state !== 'resuming') record.resuming = null;
  Object.assign(next, publicFields(record.snapshots));
  schedule(before, record, now.getTime());

  if (!isAtRest(state) || state === before.announced || quiet) return { record, event: null };
  record.announced = state;
  return { record, event: { version: 1, type: state, sandbox: next, run } };
}
