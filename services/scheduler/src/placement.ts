import {
  incompatibility,
  noSuch,
  OffshootError,
  STARTING_GUEST_MIB,
  type VmmIdentity,
} from '@offshoot/contracts';
import type { Node } from './nodes';

/** What a guest is taken to grow to, so that a node of idle guests does not look empty. */
const TYPICAL_GUEST_MIB = 256;
const AMPLE_DISK_MIB = 4096;
const HIGHEST_LOAD = 4;

/** Each is in the unit of `costOf`, in which a node's whole memory counts 1. */
const WEIGHTS = { load: 0.1, start: 0.02, coldImage: 0.05, remoteSnapshot: 0.25 };

/** What a guest asks of its node. */
export interface Needs {
  memoryMib: number;
  warmKey: string | null;
  /** What captured its snapshot. */
  vmm?: VmmIdentity;
  /** The node that has its snapshot's layers. */
  originId?: string;
  /** No other node will do. */
  onlyId?: string;
}

/** The cluster has no room now. A start may queue for some. */
export class NoRoom extends OffshootError {
  /** `inLine` is false if the start waits for one node, and so has no claim to room on others. */
  constructor(
    code: 'no_capacity' | 'unavailable',
    message: string,
    readonly inLine = false,
  ) {
    super(code, message);
  }
}

const isBigEnough = ({ status }: Node, needs: Needs) => status.memoryTotalMib >= needs.memoryMib;
const mismatch = ({ status }: Node, { vmm }: Needs) =>
  vmm ? incompatibility(vmm, status.vmm) : null;

export const couldRun = (node: Node, needs: Needs) =>
  (needs.onlyId ?? node.id) === node.id && isBigEnough(node, needs) && !mismatch(node, needs);

/** How many more guests the node would take now. */
export function roomOn({ status, guests, starting, spareMib }: Node): number {
  if (status.state !== 'ready') return 0;
  const byMemory = Math.floor(spareMib / STARTING_GUEST_MIB) - starting;
  return Math.max(0, Math.min(status.maxSandboxes - guests, byMemory));
}

export const hasRoom = (node: Node) => roomOn(node) > 0;

/** How bad a place the node is for one more guest. */
export function costOf(node: Node, { warmKey, originId }: Needs): number {
  const { maxSandboxes, memoryTotalMib, memoryAvailableMib, load, diskAvailableMib } = node.status;
  const memory = 1 - (memoryAvailableMib - node.guests * TYPICAL_GUEST_MIB) / memoryTotalMib;
  const disk = Math.max(0, 1 - (diskAvailableMib ?? Infinity) / AMPLE_DISK_MIB);
  const cold = warmKey !== null && !node.warm ? WEIGHTS.coldImage : 0;
  const remote = originId === undefined ? 0 : WEIGHTS.remoteSnapshot;
  return (
    memory +
    disk +
    node.guests / maxSandboxes +
    WEIGHTS.load * Math.min(load, HIGHEST_LOAD) +
    WEIGHTS.start * node.starting +
    (node.id === originId ? 0 : cold + remote)
  );
}

/** The nodes that can take the guest now, best first. */
export function rank(nodes: Node[], needs: Needs): Node[] {
  return nodes
    .filter((node) => hasRoom(node) && couldRun(node, needs))
    .map((node) => ({ node, cost: costOf(node, needs) }))
    .sort((a, b) => a.cost - b.cost || a.node.id.localeCompare(b.node.id))
    .map(({ node }) => node);
}

/** Why none of a cluster's nodes took the guest. */
export function whyNot(cluster: Node[], needs: Needs): OffshootError {
  const { onlyId, memoryMib } = needs;
  const nodes = cluster.filter(({ id }) => (onlyId ?? id) === id);
  const [first] = nodes;
  if (!first) {
    if (onlyId === undefined) return new NoRoom('unavailable', 'no node is ready');
    return noSuch('node', onlyId);
  }
  const none = onlyId === undefined ? 'no node can' : `node ${onlyId} cannot`;
  const compatible = nodes.filter((node) => !mismatch(node, needs));
  if (compatible.length === 0) {
    const message = `${none} restore the snapshot: ${mismatch(first, needs)}`;
    return new OffshootError('incompatible', message);
  }
  const able = compatible.filter((node) => isBigEnough(node, needs));
  if (able.length === 0) {
    const mostMib = Math.max(...compatible.map(({ status }) => status.memoryTotalMib));
    const message = `${none} run it: ${mostMib} MiB is too little for a guest of ${memoryMib}`;
    return new OffshootError('no_capacity', message, { retryable: false });
  }
  if (!able.some(({ status }) => status.state === 'ready')) {
    const why =
      onlyId === undefined ? 'no node is ready' : `node ${onlyId} is ${first.status.state}`;
    return new NoRoom('unavailable', why);
  }
  return new NoRoom('no_capacity', `${none} take another sandbox now`, onlyId === undefined);
}
