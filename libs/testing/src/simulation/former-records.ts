import type { Sandbox } from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import { fakeSandbox } from '../fakes';
import { fakeNodeStatus } from './fake-node';

const BATCH = 1000;
const AT_REST = ['running', 'paused', 'lost', 'deleted'];

/** Fills Redis as a scheduler with version 1 of the indexes left it, with these made-up sandboxes. */
export async function writeFormerRecords(redis: Redis, given: Partial<Sandbox>[]): Promise<void> {
  const all = given.map(fakeSandbox);
  for (const id of new Set(all.map(({ nodeId }) => nodeId))) {
    const { load, diskAvailableMib, pendingUploads, ...status } = fakeNodeStatus(id);
    const heartbeat = { status, incarnation: 'former', url: 'http://127.0.0.1:1' };
    const node = { version: 1, heartbeat, seenAt: new Date().toISOString() };
    await redis.hset('scheduler:nodes', id, JSON.stringify(node));
  }
  for (let from = 0; from < all.length; from += BATCH) {
    const writes = redis.multi();
    for (const each of all.slice(from, from + BATCH)) {
      const { stored, recovery, onLost, checkpointEveryMs, ...sandbox } = each;
      const { id, state, sequence, project, nodeId, createdAt, deadline } = sandbox;
      const runs = ['running', 'pausing', 'deleting'].includes(state);
      const record = {
        version: 1,
        sandbox,
        operationId: null,
        abandoned: false,
        resuming: null,
        run: runs ? { number: 1, startedAt: createdAt, endedAt: null } : null,
        announced: AT_REST.includes(state) ? state : null,
        rewoundAt: null,
      };
      writes.hset(`scheduler:sandbox:${id}`, { sequence, record: JSON.stringify(record) });
      writes.zadd(`scheduler:project:${project}`, 0, `${createdAt} ${id}`);
      if (state !== 'paused') writes.sadd(`scheduler:on-node:${nodeId}`, id);
      if (deadline) writes.zadd('scheduler:deadlines', Date.parse(deadline), id);
      if (!AT_REST.includes(state)) writes.sadd('scheduler:unsettled', id);
    }
    await writes.exec();
  }
}
