import { setTimeout as sleep } from 'node:timers/promises';
import type { Heartbeat } from '@offshoot/contracts';
import { detached } from '@offshoot/telemetry';
import { CLAIM_MS } from './agenda';
import { keys } from './keys';
import { luaKey, type Scripts } from './scripts';

/** Redis syncs every write, so those of a large cluster share one and leave it free for others. */
const BATCH_EVERY_MS = 50;
/** A node that counts its guests otherwise than its records do for this long is checked. */
const MISCOUNTS_ALLOWED = 30;

/** `doubts` is set while the node's records need checking, and rises with each new reason. */
const HEAR = `
local returns = {}
for n, beat in ipairs(input.beats) do
  local id, warm = beat.id, ARGV[2 * n + 1]
  local key = ${luaKey(keys.node, 'id')}
  local incarnation, seenMs, expiresMs, wasWarm, doubts, miscounts = unpack(redis.call('HMGET', key,
    'incarnation', 'seenMs', 'expiresMs', 'warm', 'doubts', 'miscounts'))
  local returned = incarnation ~= beat.incarnation or now - seenMs > input.leaseMs
  expiresMs = math.max(tonumber(expiresMs) or 0, now + input.leaseMs + input.marginMs)
  local agrees = redis.call('SCARD', ${luaKey(keys.guests, 'id')}) == beat.sandboxes
  miscounts = agrees and 0 or ((tonumber(miscounts) or 0) + 1)
  if returned or miscounts > ${MISCOUNTS_ALLOWED} then
    miscounts = 0
    redis.call('HINCRBY', key, 'doubts', 1)
    redis.call('ZADD', '${keys.agenda}', now + ${CLAIM_MS}, 'node ' .. id)
  elseif not doubts then
    redis.call('ZADD', '${keys.agenda}', expiresMs, 'node ' .. id)
  end
  redis.call('HDEL', key, 'mourned')
  if returned then
    redis.call('SADD', '${keys.nodeIds}', id)
    if seenMs then redis.call('HSET', key, 'leftMs', seenMs) end
  end
  if warm ~= wasWarm then
    for each in string.gmatch(wasWarm or '', '%S+') do redis.call('SREM', ${luaKey(keys.warm, 'each')}, id) end
    for each in string.gmatch(warm, '%S+') do redis.call('SADD', ${luaKey(keys.warm, 'each')}, id) end
    redis.call('HSET', key, 'warm', warm)
  end
  redis.call('HSET', key, 'record', ARGV[2 * n], 'incarnation', beat.incarnation, 'state', beat.state,
    'slots', beat.slots, 'spareMib', beat.spareMib, 'seenMs', now, 'expiresMs', expiresMs,
    'miscounts', miscounts)
  returns[n] = returned and 1 or 0
end
return returns`;

/** Renews the nodes' leases in Redis. */
export class Heartbeats {
  private batch: { beats: Heartbeat[]; written: Promise<number[]> } | undefined;
  private lastWriteMs = -Infinity;

  constructor(private readonly scripts: Scripts) {}

  /** True if the node may have changed unseen: it is new, restarted, or back from a lapse. */
  async hear(beat: Heartbeat): Promise<boolean> {
    const { beats, written } = (this.batch ??= this.nextBatch());
    const index = beats.push(beat) - 1;
    return (await written)[index] === 1;
  }

  private nextBatch() {
    const beats: Heartbeat[] = [];
    const written = detached(async () => {
      await sleep(Math.max(0, this.lastWriteMs + BATCH_EVERY_MS - performance.now()));
      this.batch = undefined;
      this.lastWriteMs = performance.now();
      return this.write(beats);
    });
    return { beats, written };
  }

  private write(heard: Heartbeat[]): Promise<number[]> {
    const { leaseMs, marginMs } = this.scripts.limits;
    const beats = heard.map(({ status, incarnation, reservedMemoryMib }) => ({
      id: status.id,
      incarnation,
      state: status.state,
      sandboxes: status.sandboxes,
      slots: status.maxSandboxes,
      spareMib: status.memoryAvailableMib - reservedMemoryMib,
    }));
    const texts = heard.flatMap(({ status, url, warm }) => [
      JSON.stringify({ version: 2, status, url }),
      [...warm].sort().join(' '),
    ]);
    return this.scripts.run(HEAR, { beats, leaseMs, marginMs }, ...texts);
  }
}
