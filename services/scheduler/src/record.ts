import {
  run,
  sandbox,
  type LifecycleEvent,
  type Sandbox,
  type SandboxState,
} from '@offshoot/contracts';
import { z } from 'zod';

/** A stored format. */
export const sandboxRecord = z.object({
  version: z.literal(1),
  sandbox,
  /** The run in progress. It goes on through `pausing` and `deleting`, which may fail. */
  run: run.nullable(),
  /** The state of the last event, so that a failed operation announces nothing. */
  announced: sandbox.shape.state.nullable(),
  /** The operation that began the last change, which a retry of it recognises. */
  operationId: z.string().nullable(),
  /** Deleted because its create or fork failed. A retry of that may make it again. */
  abandoned: z.boolean(),
  /** What a resume in progress changes if it succeeds, whoever then finds that it did. */
  resuming: z.object({ timeoutMs: sandbox.shape.timeoutMs, rewinds: z.boolean() }).nullable(),
  /** When it was last taken back to an earlier state, and so forgot its commands. */
  rewoundAt: z.string().nullable(),
});
export type SandboxRecord = z.infer<typeof sandboxRecord>;

export type Change = Partial<Omit<Sandbox, 'id' | 'project' | 'sequence' | 'deadline'>> & {
  operationId?: string;
  abandoned?: boolean;
  resuming?: SandboxRecord['resuming'];
  /** When the guest stopped, if that was earlier than now. */
  stoppedAt?: string;
  /** Counts the timeout from now, although the run goes on. */
  restartTimeout?: boolean;
};

const AT_REST = ['running', 'paused', 'lost', 'deleted'] as const;

/** False while an operation is under way, or was cut short: only the node knows the truth then. */
export function isAtRest(state: SandboxState): state is LifecycleEvent['type'] {
  return (AT_REST as readonly string[]).includes(state);
}

export const leaseOf = ({ sandbox: { id, epoch } }: SandboxRecord) => ({ sandboxId: id, epoch });

/** The record after a change, and the event that announces it, if any. */
export function applyChange(
  before: SandboxRecord,
  { operationId, abandoned, resuming, stoppedAt, restartTimeout, ...fields }: Change,
  now: Date,
): { record: SandboxRecord; event: LifecycleEvent | null } {
  const updatedAt = now.toISOString();
  const next = { ...before.sandbox, ...fields, sequence: before.sandbox.sequence + 1, updatedAt };
  const resumed = next.state === 'running' ? before.resuming : null;
  if (resumed) next.timeoutMs = resumed.timeoutMs;
  const { state, timeoutMs } = next;
  let { run } = before;
  let announcedRun = run;

  if (state === 'running') {
    if (run === null || restartTimeout) {
      next.deadline = timeoutMs === null ? null : new Date(now.getTime() + timeoutMs).toISOString();
    }
    announcedRun = run ??= { number: next.sequence, startedAt: updatedAt, endedAt: null };
  } else if (isAtRest(state)) {
    next.deadline = null;
    // The node's clock may be behind ours, and a run never ends before it began.
    const endedAt = stoppedAt ?? updatedAt;
    if (run) announcedRun = { ...run, endedAt: endedAt > run.startedAt ? endedAt : run.startedAt };
    run = null;
  }

  const event =
    isAtRest(state) && state !== before.announced
      ? { version: 1 as const, type: state, sandbox: next, run: announcedRun }
      : null;
  const record = {
    ...before,
    sandbox: next,
    run,
    announced: event?.type ?? before.announced,
    operationId: operationId ?? before.operationId,
    abandoned: abandoned ?? before.abandoned,
    resuming: resuming ?? null,
    rewoundAt: resumed?.rewinds ? updatedAt : before.rewoundAt,
  };
  return { record, event };
}

export type Birth = Omit<
  Sandbox,
  | 'state'
  | 'epoch'
  | 'sequence'
  | 'snapshotId'
  | 'durability'
  | 'stored'
  | 'recovery'
  | 'cause'
  | 'deadline'
  | 'createdAt'
  | 'updatedAt'
>;

/** A sandbox about to start. It continues the counters of an abandoned one of the same id. */
export function newRecord(birth: Birth, abandoned: SandboxRecord | null, now: Date): SandboxRecord {
  const createdAt = now.toISOString();
  const { epoch = 0, sequence = 0 } = abandoned?.sandbox ?? {};
  const unset = { snapshotId: null, durability: null, cause: null, deadline: null };
  return {
    version: 1,
    sandbox: {
      ...birth,
      ...unset,
      stored: null,
      recovery: null,
      state: 'starting',
      epoch: epoch + 1,
      sequence,
      createdAt,
      updatedAt: createdAt,
    },
    run: null,
    announced: null,
    operationId: null,
    abandoned: false,
    resuming: null,
    rewoundAt: null,
  };
}
