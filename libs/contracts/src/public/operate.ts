import { z } from 'zod';
import { count, reference, token } from '../fields';
import { vmmIdentity } from '../snapshot-manifest';
import { reads } from './operation';

export const nodeStatus = z.object({
  id: token,
  pid: count,
  state: z.enum(['ready', 'draining', 'down']),
  vmm: vmmIdentity,
  frontEnd: z.enum(['ublk', 'fuse']),
  /** Why the node picked that VMM and front end. */
  reason: z.string(),
  sandboxes: count,
  maxSandboxes: count,
  memoryTotalMib: count,
  memoryAvailableMib: count,
  /** The load average of the last minute, for each processor. */
  load: z.number().default(0),
  diskAvailableMib: count.nullable().default(null),
  /** Snapshots and layers that the object store does not have yet. */
  pendingUploads: count.default(0),
});
export type NodeStatus = z.infer<typeof nodeStatus>;

export const operateApi = {
  'node.list': reads('scheduler', z.strictObject({}), z.object({ nodes: z.array(nodeStatus) })),
  'usage.get': reads(
    'metering',
    z.strictObject({ sandboxId: reference.optional() }),
    z.object({ runningSeconds: z.number(), sandboxes: count }),
  ),
};
