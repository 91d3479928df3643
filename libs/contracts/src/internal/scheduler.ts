import { z } from 'zod';
import { nothing, token } from '../fields';
import { nodeStatus } from '../public/operate';
import { sandbox } from '../public/sandbox';
import { call } from './call';

export const HEARTBEAT_INTERVAL_MS = 1000;

export const heartbeat = z.object({
  status: nodeStatus,
  /** New with each start of the vm-host process. */
  incarnation: token,
  /** Where the node serves bulk bytes. */
  url: z.url(),
});
export type Heartbeat = z.infer<typeof heartbeat>;

export const schedulerCalls = {
  heartbeat: call('scheduler.heartbeat', heartbeat, nothing),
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
    z.object({ sandbox, nodeUrl: z.url().nullable(), rewoundMsAgo: z.number().nullable() }),
  ),
};
