import { hasGuest, type schedulerCalls } from '@offshoot/contracts';
import type { z } from 'zod';
import { finishMove } from './drain';
import type { Parts } from './parts';
import type { SandboxRecord } from './record';

async function verified(parts: Parts, record: SandboxRecord): Promise<SandboxRecord> {
  const settled = await parts.settler.settle(record);
  // To its callers, a sandbox that is moving has never stopped.
  return settled.sandbox.state === 'paused' && settled.moving
    ? finishMove(parts, settled)
    : settled;
}

/** Where a sandbox is. Nobody is kept waiting for a node that is known to be silent. */
export async function locate(
  parts: Parts,
  { project, id, verify }: z.output<typeof schedulerCalls.locate.request>,
): Promise<z.input<typeof schedulerCalls.locate.result>> {
  const { records, nodes, settler } = parts;
  let record = await records.get(project, id);
  let node = await nodes.find(record.sandbox.nodeId);
  if (verify && (!node?.silent || node.dead || !hasGuest(record.sandbox.state))) {
    record = await settler.turnOf(project, id, (found) => verified(parts, found));
    node = await nodes.find(record.sandbox.nodeId);
  }
  const { sandbox, rewoundAt } = record;
  return {
    sandbox,
    nodeUrl: node?.url ?? null,
    nodeSilent: hasGuest(sandbox.state) && (node?.silent ?? true),
    rewoundMsAgo: rewoundAt === null ? null : Date.now() - Date.parse(rewoundAt),
  };
}

/** What the records say, with no question to the node. */
export async function peek({ records, nodes }: Parts, id: string) {
  const sandbox = (await records.find(id))?.sandbox;
  if (!sandbox) return records.whole().then(() => null);
  const node = await nodes.find(sandbox.nodeId);
  return { sandbox, nodeUrl: node && !node.silent ? node.url : null };
}
