import * as z from 'zod';
import {
  count,
  durationMs,
  environment,
  labels,
  name,
  reference,
  shape,
  sizes,
  templateReference,
  timestamp,
} from '../fields';
import { confines, idleMs, limitsRequest } from '../confines';
import { headersRequest } from '../header-rules';
import { ingress, ingressRequest, USUAL_INGRESS } from '../ingress';
import { networkRequest } from '../network';
import { sample } from './sample';
import { MAX_SANDBOX_SECRETS } from './secret';
import { mount, mountsRequest } from './volume';
import { DEFAULT_DISK_MIB } from '../image';
import { membership } from './membership';
import { historyPolicy, historyRequest } from './step';
import { changes, reads } from './operation';
import { template } from './template';

export const DEFAULT_SHAPE = { vcpus: 1, memoryMib: 512 };
export const DEFAULT_TIMEOUT_MS = 3600_000;
export const MAX_FORK_COUNT = 100;
export const DEFAULT_QUEUE_MS = 10_000;
export const MAX_QUEUE_MS = 600_000;
export const MIN_CHECKPOINT_INTERVAL_MS = 1000;

export const sandboxState = z.enum([
  'starting',
  'running',
  'pausing',
  'paused',
  'resuming',
  'deleting',
  'deleted',
  'lost',
]);
export type SandboxState = z.infer<typeof sandboxState>;

const onTimeout = z.enum(['pause', 'delete']);
/** Null means no timeout. */
const timeoutMs = durationMs.nullable();

/** What becomes of a sandbox whose guest or node dies. */
const onLost = z.enum(['keep', 'recover']);
/** Null means no periodic checkpoints. */
const checkpointEveryMs = durationMs.min(MIN_CHECKPOINT_INTERVAL_MS).nullable();
/** How long a start waits for room in a full cluster. */
export const queueMs = count.max(MAX_QUEUE_MS).default(DEFAULT_QUEUE_MS);
/** Answers only once the snapshot is in the object store. */
const durable = z.boolean().default(false);

export const sandbox = z.object({
  id: z.string(),
  state: sandboxState,
  nodeId: z.string(),
  project: z.string(),
  template: z.string(),
  ...shape.shape,
  diskMib: count.default(DEFAULT_DISK_MIB),
  labels: z.record(z.string(), z.string()),
  /** The sandbox that this one was forked from. */
  parentId: z.string().nullable(),
  /** The step that it was forked from, or that its parent was at. */
  parentStep: count.nullable().default(null),
  group: membership.nullable().default(null),
  /** The platform made it for one diff or grade, and deletes it after. */
  throwaway: z.boolean().default(false),
  history: historyPolicy.nullable().default(null),
  /** The step that it goes on from, if it keeps history. */
  step: count.nullable().default(null),
  /** Rises each time the sandbox is given to a VM. */
  epoch: count,
  /** Rises with each change of this record. */
  sequence: count,
  /** The snapshot of the last pause or checkpoint, which stays until the next one succeeds. */
  snapshotId: z.string().nullable(),
  /** What that snapshot survives: `node` is any crash or reboot, `store` the node's loss too. */
  durability: z.enum(['node', 'store']).nullable(),
  /** The latest snapshot that survives the node's loss, and when it was captured. */
  stored: z.object({ snapshotId: z.string(), capturedAt: timestamp }).nullable().default(null),
  /** The last time that it was taken back to an earlier state. `count` is of all such times. */
  recovery: z
    .object({ count, at: timestamp, capturedAt: timestamp, cause: z.string() })
    .nullable()
    .default(null),
  onLost: onLost.default('keep'),
  checkpointEveryMs: checkpointEveryMs.default(null),
  ...confines.shape,
  volumes: z.array(mount).default([]),
  /** That snapshot has no memory, so the sandbox boots from it. */
  diskOnly: z.boolean().default(false),
  /** The ports that the proxy serves with no token. */
  publicPorts: z.array(z.number()).default([]),
  ingress: ingress.default(USUAL_INGRESS),
  /** A request for its guest or one of its ports resumes it, unless its pause was disk-only. */
  autoResume: z.boolean().default(false),
  /** Its node paused it for being idle. It keeps its deadline, and the next request wakes it. */
  parked: z.boolean().default(false),
  /** The pause at its timeout is disk-only. */
  diskOnlyOnTimeout: z.boolean().default(false),
  /** Why the sandbox is lost, or why the platform paused or deleted it. */
  cause: z.string().nullable(),
  timeoutMs,
  onTimeout,
  /** When `onTimeout` happens. Only a running or parked sandbox has one. */
  deadline: timestamp.nullable(),
  /** The trace of its latest start, for `trace.get`. */
  startTraceId: z.string().nullable().default(null),
  createdAt: timestamp,
  updatedAt: timestamp,
});
export type Sandbox = z.infer<typeof sandbox>;

const id = reference;
/** `network` and `headers` replace the whole, and `limits` those that it names. */
export const confining = {
  network: networkRequest.optional(),
  limits: limitsRequest.optional(),
  idleMs: idleMs.optional(),
};
const headers = headersRequest.optional();

export const sandboxApi = {
  'sandbox.create': changes(
    'scheduler',
    z.strictObject({
      template: templateReference,
      ...sizes.shape,
      env: environment.optional(),
      labels: labels.optional(),
      timeoutMs: timeoutMs.default(DEFAULT_TIMEOUT_MS),
      onTimeout: onTimeout.default('pause'),
      onLost: onLost.default('keep'),
      checkpointEveryMs: checkpointEveryMs.default(null),
      ...confining,
      secrets: z.array(name).max(MAX_SANDBOX_SECRETS).optional(),
      headers,
      volumes: mountsRequest.optional(),
      ingress: ingressRequest.optional(),
      autoResume: z.boolean().default(false),
      diskOnlyOnTimeout: z.boolean().default(false),
      /** Ends each exec with a step, which it can be rewound to and forked from. */
      history: historyRequest.optional(),
      queueMs,
    }),
    sandbox,
  ),
  'sandbox.get': reads('scheduler', z.strictObject({ id }), sandbox),
  'sandbox.list': reads(
    'scheduler',
    z.strictObject({
      state: sandboxState.exclude(['deleted']).optional(),
      /** Only the members of this group. */
      groupId: reference.optional(),
      labels: labels.optional(),
      /** As `sandbox.create` was given it. */
      template: templateReference.optional(),
      createdSince: z.iso.datetime({ offset: true }).optional(),
      newestFirst: z.boolean().default(false),
      limit: z.int().min(1).max(100).default(100),
      /** The `next` of the page before. */
      after: reference.optional(),
    }),
    z.object({ sandboxes: z.array(sandbox), next: z.string().nullable() }),
  ),
  'sandbox.timeout': changes(
    'scheduler',
    z.strictObject({ id, timeoutMs, onTimeout: onTimeout.optional() }),
    sandbox,
  ),
  'sandbox.update': changes(
    'scheduler',
    z
      .strictObject({ id, ...confining, headers })
      .refine(
        (r) => (r.network ?? r.limits ?? r.headers ?? r.idleMs) !== undefined,
        'give "network", "limits", "headers" or "idleMs"',
      ),
    sandbox,
  ),
  /** Oldest first. */
  'sandbox.metrics': reads(
    'scheduler',
    z.strictObject({ id, from: z.iso.datetime({ offset: true }).optional() }),
    z.object({ samples: z.array(sample) }),
  ),
  'sandbox.pause': changes(
    'scheduler',
    z.strictObject({ id, durable, diskOnly: z.boolean().default(false) }),
    sandbox,
  ),
  'sandbox.resume': changes(
    'scheduler',
    z.strictObject({
      id,
      timeoutMs: timeoutMs.optional(),
      /** Accepts a lost sandbox too, and takes it back to its last pause or checkpoint. */
      recover: z.boolean().default(false),
      /** Resumes it on this node, or fails. */
      nodeId: reference.optional(),
      queueMs,
    }),
    sandbox,
  ),
  'sandbox.fork': changes(
    'scheduler',
    z.strictObject({
      id,
      count: z.int().min(1).max(MAX_FORK_COUNT).default(1),
      /** Copies it as it was at this step. It may then be lost, too. */
      step: count.optional(),
      history: historyRequest.optional(),
      labels: labels.optional(),
      timeoutMs: timeoutMs.optional(),
      onTimeout: onTimeout.optional(),
      onLost: onLost.optional(),
      checkpointEveryMs: checkpointEveryMs.optional(),
      ...confining,
      /** What it leaves out is the parent's, but for `public`. */
      ingress: ingressRequest.optional(),
      /** The copies get its files, and none of its processes runs in them. */
      stopProcesses: z.boolean().optional(),
      /** Spreads the children evenly over the nodes. Otherwise they stay by their parent if they fit. */
      spread: z.boolean().default(false),
      queueMs,
    }),
    z.object({ sandboxes: z.array(sandbox) }),
  ),
  'sandbox.snapshot': changes('scheduler', z.strictObject({ id, name, durable }), template),
  'sandbox.checkpoint': changes('scheduler', z.strictObject({ id, durable }), sandbox),
  'sandbox.delete': changes(
    'scheduler',
    /** With `discard`, what it wrote to its volumes is not saved. */
    z.strictObject({ id, discard: z.boolean().default(false) }),
    sandbox,
  ),
};

export const hasGuest = (state: SandboxState) => !['paused', 'lost', 'deleted'].includes(state);
