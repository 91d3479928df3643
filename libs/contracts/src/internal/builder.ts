import * as z from 'zod';
import { blobRef } from '../blob';
import { bootable } from '../bootable';
import { count, nothing, token } from '../fields';
import { commandExit } from '../public/command';
import { call } from './call';

export const BUILD_RENEWAL_MS = 3000;
/** A node destroys a build's guest that has not been renewed for this long. */
export const BUILD_LEASE_MS = 30_000;

const ofGuest = z.object({ guestId: token });
const ofPath = ofGuest.extend({ path: z.string() });
const ofCommand = ofGuest.extend({ commandId: token });
const page = z.object({ data: z.base64(), next: count });

const exit = commandExit.omit({ durationMs: true });
export type BuildExit = z.infer<typeof exit>;

/**
 * What image-cache asks of the node that runs a build's guest. `build_failed` means that the guest
 * refused what the step asked for. Any other error is the platform's.
 */
export const builderCalls = {
  /** Boots the guest, whose lease starts when this answers. */
  open: call('vm-host.build.open', ofGuest.extend({ bootable }), nothing),
  renew: call('vm-host.build.renew', ofGuest, nothing),
  /** Safe to repeat, and to call during the boot. */
  close: call('vm-host.build.close', ofGuest, nothing),
  start: call(
    'vm-host.build.start',
    ofCommand.extend({
      program: z.union([z.object({ argv: z.array(z.string()) }), z.object({ script: z.string() })]),
      env: z.record(z.string(), z.string()),
      user: z.string().optional(),
      cwd: z.string(),
      timeoutMs: count,
    }),
    nothing,
  ),
  /** Waits a while for output. `exit` comes with the last of it. */
  read: call(
    'vm-host.build.read',
    ofCommand.extend({ stdoutOffset: count, stderrOffset: count }),
    z.object({ stdout: page, stderr: page, exit: exit.nullable() }),
  ),
  /** Makes a folder and its parents. Those that are new belong to `user`. */
  mkdir: call('vm-host.build.mkdir', ofPath.extend({ user: z.string().optional() }), nothing),
  stat: call(
    'vm-host.build.stat',
    ofPath.extend({ follow: z.boolean() }),
    z.enum(['file', 'directory', 'symlink', 'other', 'missing']),
  ),
  list: call(
    'vm-host.build.list',
    ofPath.extend({ after: z.string().optional() }),
    z.object({ names: z.array(z.string()), next: z.string().nullable() }),
  ),
  /** Ends a step: stops its processes, and stores what it wrote. None if it wrote nothing. */
  commit: call('vm-host.build.commit', ofGuest, z.array(blobRef)),
};

/** Plain tars, with the cluster token. A PUT merges one into the folder `path`; a GET packs `path`. */
export const buildFilesRoute = {
  path: '/v1/build-files',
  query: ofPath.extend({ owner: z.string().optional(), mode: z.string().optional() }),
};
