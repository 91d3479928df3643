import {
  hasGuest,
  run,
  sandbox,
  type Confines,
  type Lease,
  type LifecycleEvent,
  type Sandbox,
  type SandboxState,
} from '@offshoot/contracts';
import * as z from 'zod';
import { lineage, NO_SNAPSHOTS, publicFields } from './lineage';

/** What only the scheduler knows of a sandbox, and a change may set. */
const notes = z.object({
  /** The operation that began the last change, which a retry of it recognises. */
  operationId: z.string().nullable(),
  /** Deleted because its create or fork failed. A retry of that may make it again. */
  abandoned: z.boolean(),
  /** What a resume in progress changes if it succeeds, whoever then finds that it did. */
  resuming: z
    .object({
      timeoutMs: sandbox.shape.timeoutMs,
      rewinds: z.boolean(),
      /** The step that its owner takes it back to. */
      step: z.number().optional(),
      snapshots: lineage.optional(),
      /** It wakes from being parked, so its timeout does not begin anew. */
      keepsDeadline: z.boolean().optional(),
      /** It starts over from its group's state. */
      replaces: z.boolean().optional(),
      /** Where the sandbox was, and is again if the resume fails. */
      fromNodeId: z.string().optional(),
    })
    .nullable(),
  snapshots: lineage,
  /** A checkpoint that was asked for, and that the node may have made. */
  checkpointing: z.string().nullable().default(null),
  /**
   * How it was lost. After `silence` its guest may live on, frozen. A `stranded` one was paused, and
   * its snapshot is on a dead node.
   */
  loss: z.enum(['silence', 'stranded', 'ended']).default('silence'),
  /** It was paused only to go on elsewhere, with this deadline. */
  moving: z.object({ deadline: sandbox.shape.deadline }).nullable().default(null),
  /** Its guest may not be under the network policy and the limits that the record has. */
  confining: z.boolean().default(false),
  /** Made from the object store, and not started since: it may have epochs that we forgot. */
  rebuilt: z.boolean().default(false),
  /** `warmKeyOf` its image. */
  warmKey: z.string().nullable().default(null),
  /** The number of its next step. */
  nextStep: z.number().default(0),
  /** Of a group's member: whether it has had a request, and is to be replaced even so. */
  member: z.object({ engaged: z.boolean(), replace: z.boolean() }).nullable().default(null),
});

export type Notes = z.infer<typeof notes>;

const current = notes.extend({
  version: z.literal(1),
  sandbox,
  /** The run in progress. It goes on through `pausing` and `deleting`, which may fail. */
  run: run.nullable(),
  /** The state of the last event, so that a failed operation announces nothing. */
  announced: sandbox.shape.state.nullable(),
  /** When it was last taken back to an earlier state, and so forgot its commands. */
  rewoundAt: z.string().nullable(),
  /** The steps from this one on were made since, and so lead to its present state. */
  branchedAt: z.number().default(0),
  /** When its next periodic checkpoint, or its recovery, is due. */
  dueMs: z.number().default(0),
  /** Losses and failed recoveries in quick succession. */
  setbacks: z.number().default(0),
});
export type SandboxRecord = z.infer<typeof current>;

/** A stored format. A record without `snapshots` is from when they never left their node. */
export const sandboxRecord = current
  .partial({ snapshots: true })
  .transform((record): SandboxRecord => {
    if (record.snapshots) return { ...record, snapshots: record.snapshots };
    const { snapshotId: id, nodeId: originId, updatedAt: capturedAt } = record.sandbox;
    const latest = id === null ? null : { id, originId, capturedAt, number: 1 };
    return { ...record, snapshots: { ...NO_SNAPSHOTS, latest } };
  });

const AT_REST = ['running', 'paused', 'lost', 'deleted'] as const;

/** False while an operation is under way, or was cut short: only the node knows the truth then. */
export function isAtRest(state: SandboxState): state is LifecycleEvent['type'] {
  return (AT_REST as readonly string[]).includes(state);
}

export const lacksFirstStep = ({ sandbox, nextStep }: SandboxRecord) =>
  sandbox.history !== null && nextStep === 0;

export const confinesOf = ({ network, limits, secrets, headers, idleMs }: Sandbox): Confines => ({
  network,
  limits,
  secrets,
  headers,
  idleMs,
});

export const leaseOf = ({ sandbox: { id, epoch } }: SandboxRecord) => ({ sandboxId: id, epoch });

/** Whether the guest under this lease is the sandbox's own, and should live. */
export function accountsFor({ sandbox, loss }: SandboxRecord, nodeId: string, { epoch }: Lease) {
  const { state } = sandbox;
  const wanted = state === 'lost' ? loss === 'silence' : hasGuest(state) && state !== 'deleting';
  return wanted && sandbox.nodeId === nodeId && sandbox.epoch === epoch;
}

export type Birth = Pick<
  Sandbox,
  | 'id'
  | 'project'
  | 'template'
  | 'vcpus'
  | 'memoryMib'
  | 'diskMib'
  | 'labels'
  | 'parentId'
  | 'parentStep'
  | 'group'
  | 'history'
  | 'timeoutMs'
  | 'onTimeout'
  | 'onLost'
  | 'checkpointEveryMs'
  | 'volumes'
  | 'ingress'
  | 'autoResume'
  | 'diskOnlyOnTimeout'
  | keyof Confines
> & { throwaway?: boolean };

/** The record of a sandbox about which nothing else is known. */
export const recordOf = (sandbox: Sandbox): SandboxRecord => ({
  version: 1,
  sandbox,
  run: null,
  announced: null,
  operationId: null,
  abandoned: false,

  resuming: null,
  rewoundAt: null,
  snapshots: NO_SNAPSHOTS,
  checkpointing: null,
  confining: false,
  loss: 'ended',
  moving: null,
  rebuilt: false,
  warmKey: null,
  dueMs: 0,
  setbacks: 0,
  nextStep: 0,
  branchedAt: 0,
  member: null,
});

/** A sandbox yet to be placed. It continues the counters of an abandoned one of the same id. */
export function newRecord(birth: Birth, abandoned: SandboxRecord | null, now: Date): SandboxRecord {
  const createdAt = now.toISOString();
  const { epoch = 0, sequence = 0 } = abandoned?.sandbox ?? {};
  return recordOf({
    ...birth,
    throwaway: birth.throwaway ?? false,
    ...publicFields(NO_SNAPSHOTS),
    state: 'deleted',
    nodeId: '',
    epoch,
    sequence,
    createdAt,
    updatedAt: createdAt,
    cause: null,
    deadline: null,
    recovery: null,
    publicPorts: [],
    step: null,
    parked: false,
    startTraceId: null,
  });
}
