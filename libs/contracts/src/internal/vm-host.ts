import { z } from 'zod';
import { bootable } from '../bootable';
import { count, nothing, timestamp, token } from '../fields';
import { call } from './call';

/** One life of a sandbox in one VM. A node refuses an epoch older than one that it has seen. */
const lease = z.object({ sandboxId: token, epoch: count });
export type Lease = z.infer<typeof lease>;

export const machineStatus = z.discriminatedUnion('state', [
  z.object({ state: z.literal('running') }),
  z.object({ state: z.literal('paused'), snapshotId: token, at: timestamp }),
  z.object({ state: z.literal('gone'), cause: z.string(), at: timestamp.nullable() }),
]);
export type MachineStatus = z.infer<typeof machineStatus>;

/** A running guest, or the snapshot of a paused one. */
const source = lease.extend({ pausedAs: token.nullable() });
export type CaptureSource = z.infer<typeof source>;

/** Bulk requests carry the caller's project in this header. */
export const PROJECT_HEADER = 'offshoot-project';

export const vmHostCalls = {
  /** Restores a guest, and answers once its clock and identity are set. */
  start: call(
    'vm-host.start',
    lease.extend({
      project: token,
      from: z.union([bootable, z.object({ snapshotId: token })]),
      /** Null for a resume, which keeps its identity. */
      clone: z.object({ env: z.record(z.string(), z.string()) }).nullable(),
    }),
    nothing,
  ),
  /**
   * Sees that every node of this kind can restore the image, by booting it if none has. Fails with
   * `build_failed` if its start command or ready check does. `output` is the end of what they wrote.
   */
  prepare: call(
    'vm-host.prepare',
    bootable.extend({ project: token }),
    z.object({ booted: z.boolean(), output: z.string() }),
  ),
  /** Answers once the snapshot is synced and in the catalogue. A failure leaves the guest running. */
  pause: call('vm-host.pause', lease, machineStatus),
  /** Makes a named snapshot. The guest goes on. */
  snapshot: call(
    'vm-host.snapshot',
    source.extend({ snapshotId: token, name: z.string() }),
    nothing,
  ),
  /** Makes, or makes anew, a snapshot that lasts until `drop` or until it has long been unused. */
  forkPoint: call('vm-host.fork-point', source.extend({ snapshotId: token }), nothing),
  drop: call('vm-host.drop', z.object({ snapshotId: token }), nothing),
  /** Ends this epoch or any earlier one. Safe to repeat. */
  destroy: call('vm-host.destroy', lease, nothing),
  /** The truth, once work in flight has ended. An epoch reported as not running never starts. */
  status: call('vm-host.status', lease, machineStatus),
  leases: call('vm-host.leases', nothing, z.array(lease)),
};
