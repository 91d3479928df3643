import { OffshootError, type NodeStatus, type ResultOf } from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import { uploaded } from './durability';
import type { Parts } from './parts';
import { couldRun } from './placement';
import { mourn } from './reconcile';
import type { SandboxRecord } from './record';
import { resumeRecord } from './resume';
import { pauseRecord } from './transitions';

/** Each is paused while it moves, so more at once would only make each wait longer. */
const MOVES_AT_ONCE = 4;

const moves = counter('offshoot.scheduler.moves', 'Sandboxes that a drain moved to another node');

/** Resumes a sandbox that was paused for a move, in its turn: elsewhere, or else where it was. */
export function finishMove(parts: Parts, record: SandboxRecord): Promise<SandboxRecord> {
  return parts.queue.run(0, (ticket) => resumeRecord(parts, record, { ticket }));
}

/** Returns the sandbox's new node, or null if it did not need to move. */
function move(parts: Parts, id: string, from: NodeStatus): Promise<string | null> {
  const { settler, placer } = parts;
  return settler.turn(id, async (found) => {
    let record = found && (await settler.atRest(found));
    if (record?.sandbox.nodeId !== from.id) return null;
    const { state, memoryMib, deadline } = record.sandbox;
    if (state === 'running') {
      const needs = { memoryMib, warmKey: record.warmKey, vmm: from.vmm };
      const found = await placer.candidates(needs, new Set([from.id]));
      if (found instanceof Error) throw found;
      const cause = `it is moving off node ${from.id}`;
      record = await pauseRecord(parts, record, { cause, notes: { moving: { deadline } } });
    } else if (state !== 'paused' || !record.moving) {
      return null;
    }
    const { nodeId } = (await finishMove(parts, record)).sandbox;
    if (nodeId === from.id) throw new OffshootError('no_capacity', 'no other node would take it');
    moves.add();
    return nodeId;
  });
}

/** Takes a node out of placement, moves its running sandboxes away, and waits for its uploads. */
export async function drain(parts: Parts, id: string): Promise<ResultOf<'node.drain'>> {
  const { nodes, records, limits } = parts;
  const { status, guests } = await nodes.get(id);
  if (status.state === 'down') {
    throw new OffshootError('wrong_state', `node ${id} is down, so nothing can be moved off it`);
  }
  const needs = { memoryMib: 0, warmKey: null, vmm: status.vmm };
  const hasTaker = (await nodes.all()).some(
    (node) => node.id !== id && node.status.state === 'ready' && couldRun(node, needs),
  );
  if (guests > 0 && !hasTaker) {
    const message = `node ${id} is not drained: no other ready node could run its sandboxes`;
    throw new OffshootError('no_capacity', message, { retryable: false });
  }
  // From this write on no start is admitted, so the list that follows is complete.
  await nodes.cordon(id, true);
  const moved: { id: string; nodeId: string }[] = [];
  const stayed: { id: string; reason: string }[] = [];

  const moveOne = async (sandboxId: string) => {
    try {
      if (!(await nodes.get(id)).cordoned) throw new OffshootError('cancelled', 'it was undrained');
      const nodeId = await inSpan('move', () => move(parts, sandboxId, status));
      if (nodeId !== null) moved.push({ id: sandboxId, nodeId });
    } catch (error) {
      parts.log.warn({ err: error, sandboxId }, 'a sandbox could not be moved');
      stayed.push({ id: sandboxId, reason: OffshootError.from(error).message });
    }
  };
  await pLimit(MOVES_AT_ONCE).map(await records.guestsOf(id), moveOne);

  const deadline = performance.now() + limits.uploadWaitMs;
  let done = false;
  while (!done && performance.now() < deadline && !(await nodes.isDead(id))) {
    done = await uploaded(parts, id);
  }
  const node = await nodes.get(id);
  // Its last heartbeat may be from before the moves.
  const fresh = { sandboxes: node.guests, ...(done && { pendingUploads: 0 }) };
  return { node: { ...node.status, ...fresh }, moved, stayed, uploaded: done };
}

export async function undrain({ nodes }: Parts, id: string): Promise<NodeStatus> {
  await nodes.cordon(id, false);
  return (await nodes.get(id)).status;
}

/** Forgets a node that is down. What only it held is lost. */
export async function removeNode(parts: Parts, id: string): Promise<NodeStatus> {
  const { status } = await parts.nodes.get(id);
  if (await parts.nodes.forget(id)) {
    await mourn(parts, id);
    return status;
  }
  if (status.state !== 'down') {
    throw new OffshootError(
      'wrong_state',
      `node ${id} is ${status.state}; drain and stop it first`,
    );
  }
  throw new OffshootError('unavailable', `node ${id} may still run sandboxes until its lease ends`);
}
