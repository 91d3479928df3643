import * as z from 'zod';
import { blobRef } from '../blob';
import { bootable } from '../bootable';
import { confines } from '../confines';
import { count, digest, guestPath, guestUser, nothing, timestamp, token } from '../fields';
import { portableSnapshot } from '../portable-snapshot';
import { mount } from '../public/volume';
import { mountedVolume } from '../snapshot-manifest';
import { absence, call } from './call';

/** One life of a sandbox in one VM. A node refuses an epoch older than one that it has seen. */
export const lease = z.object({ sandboxId: token, epoch: count });
export type Lease = z.infer<typeof lease>;

export const machineStatus = z.discriminatedUnion('state', [
  z.object({ state: z.literal('running') }),
  z.object({
    state: z.literal('paused'),
    snapshotId: token,
    at: timestamp,
    diskOnly: z.literal(true).optional(),
  }),
  z.object({ state: z.literal('gone'), cause: z.string(), at: timestamp.nullable() }),
]);
export type MachineStatus = z.infer<typeof machineStatus>;

/** A running guest, or the snapshot of a paused one. */
const source = lease.extend({ pausedAs: token.nullable() });
export type CaptureSource = z.infer<typeof source>;

/** A snapshot, and the node that made it, which has it until the object store does. */
const snapshotAt = z.object({ snapshotId: token, originId: token });
export type SnapshotAt = z.infer<typeof snapshotAt>;

const ofSandbox = z.object({ project: token, id: z.string() });

/** Bulk requests carry the caller's project in this header. */
export const PROJECT_HEADER = 'offshoot-project';

export const vmHostCalls = {
  /** Restores a guest, and answers once its clock and identity are set. */
  start: call(
    'vm-host.start',
    lease.extend({
      project: token,
      from: z.union([bootable, snapshotAt]),
      /** The vm-host process that it is meant for. A later one has forgotten which epochs ended. */
      incarnation: token.optional(),
      /** Null for a resume, which keeps its identity. */
      clone: z
        .object({ env: z.record(z.string(), z.string()), stopProcesses: z.boolean().optional() })
        .nullable(),
      confines: confines.prefault({}),
      /** Those that its snapshot does not have are mounted. */
      volumes: z.array(mount).default([]),
      /** How many guests may be starting here from this snapshot, this one included. A hint. */
      together: z.int().min(1).default(1),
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
  /**
   * Answers once the snapshot is synced and in the catalogue. A failure leaves the guest running,
   * and so does `ifIdle` if it has had a request since its node found it idle.
   */
  pause: call(
    'vm-host.pause',
    lease.extend({ diskOnly: z.boolean().default(false), ifIdle: z.boolean().optional() }),
    machineStatus,
  ),
  /** A call with a lower `sequence` than one before it changes nothing. */
  confine: call('vm-host.confine', lease.extend({ confines, sequence: count }), nothing),
  /** A volume as the guest or its snapshot has it, once the object store has all its layers. */
  exportVolume: call(
    'vm-host.export-volume',
    source.extend({ name: z.string() }),
    z.object({ volume: mountedVolume, epoch: count, at: timestamp }),
  ),
  /** Copies a guest's file, or a tar of its folder, to the object store. */
  exportPath: call(
    'vm-host.export-path',
    ofSandbox.extend({ path: guestPath, user: guestUser.optional() }),
    z.union([absence, z.object({ blob: blobRef, path: z.string(), isFolder: z.boolean() })]),
  ),
  /** From now on the guest's commands see an empty `/grader`, and a folder for the reward. */
  beginGrade: call(
    'vm-host.begin-grade',
    ofSandbox.extend({ user: guestUser.optional() }),
    z.union([
      absence,
      z.object({ owner: z.string(), rewardFile: z.string(), sealed: z.boolean() }),
    ]),
  ),
  /** Makes `/grader` read-only. */
  sealGrade: call('vm-host.seal-grade', ofSandbox, z.union([absence, nothing])),
  /** The start of the reward file, if there is one. */
  readReward: call(
    'vm-host.read-reward',
    ofSandbox,
    z.union([absence, z.object({ text: z.string().nullable() })]),
  ),
  /** Makes a named snapshot. The guest goes on. */
  snapshot: call(
    'vm-host.snapshot',
    source.extend({ snapshotId: token, name: z.string() }),
    nothing,
  ),
  /** Like a pause, but the guest goes on. Safe to repeat. */
  checkpoint: call(
    'vm-host.checkpoint',
    lease.extend({ snapshotId: token }),
    z.object({ at: timestamp }),
  ),
  /**
   * Answers once the object store has this snapshot, or with none given, all that the node has to
   * upload. Fails with `unavailable` after `waitMs`, and the upload goes on.
   */
  awaitUpload: call(
    'vm-host.await-upload',
    z.object({ snapshotId: token.optional(), waitMs: count }),
    nothing,
  ),
  /**
   * For another node. `staged` are the blobs that the object store may not have yet. Until it does,
   * the node serves them as image-cache serves blobs.
   */
  export: call(
    'vm-host.export',
    z.object({ snapshotId: token }),
    z.object({ snapshot: portableSnapshot, staged: z.array(digest) }),
  ),
  /** Where the node serves its staged blobs. It answers at once, so it is a sign of life too. */
  locate: call('vm-host.locate', nothing, z.object({ url: z.url() })),
  /** The blobs that the node needs, or needed in the last `withinMs`, sorted, a page at a time. */
  holdings: call(
    'vm-host.holdings',
    z.object({ withinMs: count, after: digest.optional() }),
    z.object({ digests: z.array(digest), more: z.boolean() }),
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
