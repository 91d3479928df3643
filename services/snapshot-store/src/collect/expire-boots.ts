import { bootObjectKey } from '../boots';
import { inTurn, type Parts } from '../parts';
import { script } from '../redis-index';
import { fingerprint, type Holdings } from './holdings';

/** The boot's own record is one of the references to its memory. */
const INSPECT = script(`
local images, memory = unpack(call('HMGET', 'boot:' .. ARGV[1], 'images', 'memory'))
if not images then return false end
local wanted = tonumber(call('HGET', 'refs', memory) or 0) > 1
for mark in words(images) do wanted = wanted or call('HEXISTS', 'refs', mark) == 1 end
return {memory, wanted and 1 or 0, now - call('ZSCORE', 'boots', ARGV[1])}`);
const REMOVE = script(`
call('DEL', 'boot:' .. ARGV[1])
call('ZREM', 'boots', ARGV[1])
forgetObject(ARGV[2])`);

/**
 * Removes the boot snapshots that no template, snapshot or node has a use for, and those long
 * unused. Their blobs are then collected like any others. Returns how many.
 */
export async function expireBoots(parts: Parts, { held, atMs }: Holdings, lost: AbortSignal) {
  const { index, store, options } = parts;
  const isNeedless = async (key: string) => {
    const found = await index.run<[string, 0 | 1, number] | null>(INSPECT, key);
    if (!found) return false;
    const [memory, wanted, unusedMs] = found;
    if (!held.has(fingerprint(memory))) {
      return unusedMs > (wanted ? options.bootUnusedMs : options.graceMs);
    }
    await index.command('ZADD', 'boots', 'XX', 'GT', atMs, key);
    return false;
  };
  let removed = 0;
  for (const key of await index.command<string[]>('ZRANGE', 'boots', 0, -1)) {
    lost.throwIfAborted();
    if (!(await isNeedless(key))) continue;
    await inTurn(parts, `boot:${key}`, async () => {
      if (!(await isNeedless(key))) return;
      await store.delete(bootObjectKey(key));
      await index.run(REMOVE, key, bootObjectKey(key));
      removed++;
    });
  }
  return removed;
}
