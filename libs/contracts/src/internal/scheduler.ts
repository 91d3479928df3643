import * as z from 'zod';
import { count, nothing, timestamp, token } from '../fields';
import { guestsInUse } from '../public/access';
import { nodeStatus } from '../public/operate';
import { sample } from '../public/sample';
import { sandbox } from '../public/sandbox';
import { step, stepCommand } from '../public/step';
import { storedStep } from '../stored-step';
import { snapshotSummary } from '../snapshot-manifest';
import { call } from './call';
import { lease } from './vm-host';

export const HEARTBEAT_INTERVAL_MS = 1000;

export const heartbeat = z.object({
  status: nodeStatus,
  /** New with each start of the vm-host process. */
  incarnation: token,
  /** Where the node serves bulk bytes. */
  url: z.url(),
  /** `warmKeyOf` the top image layer of each image that it ran lately, at most 256. */
  warm: z.array(z.string()).default([]),
  /** It starts no guest that would leave it less memory available than this. */
  reservedMemoryMib: count.default(0),
});
export type Heartbeat = z.infer<typeof heartbeat>;

export const schedulerCalls = {
  /**
   * Renews the node's lease, and answers only once Redis has that. The node freezes its guests
   * `leaseMs` after it sent the last heartbeat that was answered.
   */
  heartbeat: call('scheduler.heartbeat', heartbeat, z.object({ leaseMs: count })),
  /**
   * A node whose lease lapsed, or that has restarted, asks this after a heartbeat. It lets the
   * guests of `kept` go on, and ends the others. It may ask for a thousand at a time.
   */
  confirm: call(
    'scheduler.confirm',
    z.object({ nodeId: token, leases: z.array(lease) }),
    z.object({ kept: z.array(token) }),
  ),
  /**
   * snapshot-store lists a sandbox's pauses and checkpoints. The scheduler notes which are stored,
   * and says which nobody can need any more. With `again`, it cannot tell yet for some. `sandbox`
   * is null if there is no record, and then nothing is discarded.
   */
  review: call(
    'scheduler.review',
    z.object({
      sandboxId: token,
      snapshots: z.array(z.object({ manifest: snapshotSummary, stored: z.boolean() })),
      /** Those that were stored as steps. There may be thousands, so they are only named. */
      storedSteps: z.array(token).default([]),
      /** One that is about to be stored. If it is a step's, the answer has that step. */
      storing: token.optional(),
    }),
    z.object({
      sandbox: sandbox.nullable(),
      discard: z.array(token),
      again: z.boolean(),
      step: storedStep.optional(),
    }),
  ),
  /**
   * Adds a step to a sandbox's history, once for each `key`. A checkpoint that fails leaves a step
   * with no state, and so does a `refusal`. Fails with `wrong_state` if the sandbox has been taken
   * back within `sinceMs`, since the command then ran in another branch.
   */
  addStep: call(
    'scheduler.add-step',
    z.object({
      project: token,
      id: z.string(),
      key: z.string(),
      command: stepCommand.nullable(),
      sinceMs: z.number(),
      refusal: z.string().nullable(),
    }),
    step,
  ),
  /** A node finds a guest idle. */
  park: call('scheduler.park', lease.extend({ cause: z.string() }), nothing),
  /** Those of these sandboxes that are no longer parked under that epoch. */
  woken: call('scheduler.woken', z.array(lease), z.array(token)),
  /**
   * A group's member is about to get a request, so a loss costs it its work from now on. If it was
   * lost before, it is first replaced.
   */
  engage: call('scheduler.engage', z.object({ project: token, id: token }), sandbox),
  /** Every node that has not been removed. One that is down has the time of its last heartbeat. */
  nodes: call(
    'scheduler.nodes',
    nothing,
    z.array(z.object({ id: token, silentSince: timestamp.nullable() })),
  ),
  /**
   * What metering needs to know of time. The records go back to `beganAt`: a run from before it was
   * forgotten, and will never be announced as ended.
   */
  pulse: call(
    'scheduler.pulse',
    nothing,
    z.object({
      beganAt: timestamp,
      silent: z.array(z.object({ nodeId: token, lastHeardAt: timestamp })),
    }),
  ),
  /** A node's latest figures of its guests. */
  samples: call('scheduler.samples', z.array(z.object({ sandboxId: token, sample })), nothing),
  inUse: call('scheduler.in-use', z.object({ project: token }), guestsInUse),
  /** Pauses the project's running sandboxes, as far as it can. */
  pauseProject: call(
    'scheduler.pause-project',
    z.object({ project: token, cause: z.string() }),
    z.object({ paused: z.array(token) }),
  ),
  /** A sandbox of any project, for the port proxy, which has no key to name the project by. */
  peek: call(
    'scheduler.peek',
    z.object({ id: token }),
    z.object({ sandbox, nodeUrl: z.url().nullable() }).nullable(),
  ),
  /** The node on which to boot an image or run a build, and where it takes bulk bytes. */
  pickNode: call('scheduler.pick-node', nothing, z.object({ nodeId: token, url: z.url() })),
  /** A node stopped a guest unasked. The scheduler asks it for the facts, then answers. */
  changed: call('scheduler.changed', z.object({ sandboxId: token }), nothing),
  /**
   * Where a sandbox is, even a lately deleted one. With `verify`, any operation on it ends first,
   * and the record is checked against its node.
   */
  locate: call(
    'scheduler.locate',
    z.object({ project: token, id: z.string(), verify: z.boolean() }),
    z.object({
      sandbox,
      nodeUrl: z.url().nullable(),
      /** Its node has gone silent, so the record could not be checked. */
      nodeSilent: z.boolean().default(false),
      rewoundMsAgo: z.number().nullable(),
    }),
  ),
};

/** About what a clone takes before it does any work. Nodes and the scheduler admit by the same figure. */
export const STARTING_GUEST_MIB = 32;
