import * as z from 'zod';
import { count, reference, token } from '../fields';
import { vmmIdentity } from '../snapshot-manifest';
import { changes, reads } from './operation';

export const nodeStatus = z.object({
  id: token,
  pid: count,
  state: z.enum(['ready', 'draining', 'down']),
  vmm: vmmIdentity,
  frontEnd: z.enum(['ublk', 'fuse']),
  /** Why the node picked that VMM and front end. */
  reason: z.string(),
  /** Why its guests have no network, if they have none. */
  offline: z.string().nullable().default(null),
  sandboxes: count,
  maxSandboxes: count,
  memoryTotalMib: count,
  memoryAvailableMib: count,
  /** The load average of the last minute, for each processor. */
  load: z.number().default(0),
  diskAvailableMib: count.nullable().default(null),
  /** Snapshots and layers that the object store does not have yet. */
  pendingUploads: count.default(0),
  /** Sums over its sandboxes: their sizes, what their VMMs hold alone, and what those map from files. */
  guestMemory: z
    .object({ promisedMib: count, privateMib: count, sharedMib: count })
    .nullable()
    .default(null),
  /** Its cache of layers. Hits and misses are of chunks, since vm-host started. */
  cache: z
    .object({ bytes: count, maxBytes: count, hits: count, misses: count })
    .nullable()
    .default(null),
});
export type NodeStatus = z.infer<typeof nodeStatus>;

const ofNode = z.strictObject({ id: reference });

export const operateApi = {
  'node.list': reads('scheduler', z.strictObject({}), z.object({ nodes: z.array(nodeStatus) })),
  'node.drain': changes(
    'scheduler',
    ofNode,
    z.object({
      node: nodeStatus,
      /** Each sandbox that now runs elsewhere, and where. */
      moved: z.array(z.object({ id: z.string(), nodeId: z.string() })),
      stayed: z.array(z.object({ id: z.string(), reason: z.string() })),
      /** The object store has all that the node held, so its loss would cost no snapshot. */
      uploaded: z.boolean(),
    }),
  ),
  'node.undrain': changes('scheduler', ofNode, nodeStatus),
  'node.remove': changes('scheduler', ofNode, nodeStatus),
};
