import { storeStatus, type StoreStatus } from '@offshoot/contracts';
import { gauge } from '@offshoot/telemetry';
import type { Parts } from './parts';
import { script } from './redis-index';

const SHOWN = 100;

const STATUS = script(`
local drops = 0
for _, nodeId in ipairs(call('ZRANGE', 'dropping', 0, -1)) do
  drops = drops + call('ZCARD', 'drops:' .. nodeId)
end
return {
  {call('SCARD', 'stored'), call('SCARD', 'pending'), call('HLEN', 'images'), call('ZCARD', 'boots'),
    call('ZCARD', 'reviews'), call('ZCARD', 'erasures'), drops, tonumber(call('GET', 'built-at'))},
  call('GET', 'round') or 'null', call('GET', 'blocked') or '[]',
  call('HRANDFIELD', 'unreadable', ${SHOWN})}`);

export async function status({ index, options }: Parts): Promise<StoreStatus> {
  const [counts, round, blocked, unreadable] =
    await index.run<[number[], string, string, string[]]>(STATUS);
  const [stored, pending, images, boots, reviews, erasures, drops, builtAtMs = 0] = counts;
  return storeStatus.parse({
    snapshots: { stored, pending },
    images,
    boots,
    backlog: { reviews, erasures, drops },
    graceMs: options.graceMs,
    collectEveryMs: options.collectEveryMs,
    indexedAt: new Date(builtAtMs).toISOString(),
    lastRound: JSON.parse(round) as unknown,
    blocked: JSON.parse(blocked) as unknown,
    unreadable: unreadable.sort(),
  });
}

/** These are the cluster's, so every replica reports the same. */
export function observeStatus(parts: Parts): void {
  gauge('offshoot.store.snapshots', 'Snapshots in the catalogue', async () =>
    Object.entries((await status(parts)).snapshots).map(([state, count]) => [count, { state }]),
  );
  gauge('offshoot.store.backlog', 'Reviews, erasures and drops still to do', async () =>
    Object.entries((await status(parts)).backlog).map(([kind, count]) => [count, { kind }]),
  );
  gauge('offshoot.store.blob.bytes', 'Bytes of blobs at the last round', async () => {
    return (await status(parts)).lastRound?.blobs.bytes ?? [];
  });
  gauge('offshoot.store.unreadable', 'Objects that are damaged, or of a newer format', () =>
    parts.index.command<number>('HLEN', 'unreadable'),
  );
  gauge('offshoot.store.blocked', 'Reasons why the collector holds back', async () => {
    return (await status(parts)).blocked.length;
  });
}
