import { vmHostCalls } from '@offshoot/contracts';
import { allEnded } from '@offshoot/service';
import { DROP_KEPT_MS } from './catalogue';
import { deletionKey, oldEntryKey, snapshotKey } from './objects';
import type { Parts } from './parts';
import { script } from './redis-index';

const DROPS_A_TURN = 32;
/** A discard is remembered for this long after a round of the collector, for calls that come late. */
const GONE_KEPT_MS = 3600_000;

const NEXT_DROPS = script(`
local drops = 'drops:' .. ARGV[1]
call('ZREMRANGEBYSCORE', drops, 0, now - ${DROP_KEPT_MS})
local rows = {}
for _, id in ipairs(call('ZRANGE', drops, 0, ${DROPS_A_TURN - 1})) do
  table.insert(rows, {id, call('GET', 'gone:' .. id) or ''})
end
return rows`);

const DROPPED = script(`
local nodeId, id, keptMs = unpack(ARGV)
call('ZREM', 'drops:' .. nodeId, id)
call('PEXPIRE', 'gone:' .. id, keptMs)`);

/** Removes a discarded snapshot's objects. */
export async function erase({ store }: Parts, id: string): Promise<void> {
  await Promise.all([snapshotKey(id), oldEntryKey(id)].map((key) => store.delete(key)));
}

/** Has a node delete some of its discarded snapshots. True if it may have more. */
export async function dropOnNode(parts: Parts, nodeId: string): Promise<boolean> {
  const { index, bus, store, options } = parts;
  const rows = await index.run<[id: string, mark: string][]>(NEXT_DROPS, nodeId);
  await allEnded(
    rows.map(async ([id, mark]) => {
      await bus.call(vmHostCalls.drop, { snapshotId: id }, nodeId);
      if (mark === 'marked') {
        // The deletion object goes last, when nothing is left that could bring the snapshot back.
        await erase(parts, id);
        await store.delete(deletionKey(nodeId, id));
      }
      await index.run(DROPPED, nodeId, id, GONE_KEPT_MS + options.collectEveryMs);
    }),
  );

  return rows.length === DROPS_A_TURN;
}
