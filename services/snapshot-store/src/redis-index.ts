import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';

export const PREFIX = 'snapshot-store:';
/** A stored format, which covers every key under the prefix. */
export const INDEX_VERSION = '1';
const UNBUILT = 'UNBUILT';
const POLL_MS = 50;

/**
 * `refs` counts, for each digest, the owners in `roots` that name it. A blob that gains a reference
 * is no longer condemned, so its grace starts anew when it has lost the last. `charges`, `holds:*`
 * and `storage` do the like for each project's bytes.
 */
const PRELUDE = `
local function call(command, key, ...) return redis.call(command, '${PREFIX}' .. key, ...) end
local rebuild = table.remove(ARGV, 1)
if call('GET', rebuild == '' and 'version' or 'rebuild') ~= (rebuild == '' and '${INDEX_VERSION}' or rebuild) then
  return '${UNBUILT}'
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function words(text) return string.gmatch(text or '', '%S+') end
local function setRoots(owner, digests)
  local before = call('HGET', 'roots', owner)
  for digest in words(digests) do
    if call('HINCRBY', 'refs', digest, 1) == 1 then call('HDEL', 'condemned', digest) end
  end
  for digest in words(before) do
    if call('HINCRBY', 'refs', digest, -1) <= 0 then call('HDEL', 'refs', digest) end
  end
  if digests then call('HSET', 'roots', owner, digests) else call('HDEL', 'roots', owner) end
end
local function count(charge, by)
  local project = string.match(charge, '%S+')
  for blob, bytes in string.gmatch(charge, ' (%S+=(%d+))') do
    local holders = call('HINCRBY', 'holds:' .. project, blob, by)
    if holders == 0 then call('HDEL', 'holds:' .. project, blob) end
    if holders == math.max(by, 0) and call('HINCRBY', 'storage', project, by * bytes) == 0 then
      call('HDEL', 'storage', project)
    end
  end
end
local function setCharge(owner, charge)
  local before = call('HGET', 'charges', owner)
  if charge then count(charge, 1) end
  if before then count(before, -1) end
  if charge then call('HSET', 'charges', owner, charge) else call('HDEL', 'charges', owner) end
end
local function forgetObject(key)
  setRoots(key, nil)
  setCharge(key, nil)
  call('HDEL', 'checked', key)
end
`;

export interface Script {
  source: string;
  sha: string;
}

/** The client resends after a reconnect, so each must be safe to repeat. */
export function script(body: string): Script {
  const source = PRELUDE + body;
  return { source, sha: createHash('sha1').update(source).digest('hex') };
}

type Argument = string | number;

/**
 * What the replicas share. Every script first checks that the index is whole, so that a Redis
 * that has lost its data never passes for an empty catalogue.
 */
export class RedisIndex {
  /** `rebuild` is the token of a rebuild, whose scripts run for as long as Redis holds that token. */
  constructor(
    private readonly redis: Redis,
    private readonly waitMs: number,
    private readonly rebuild = '',
  ) {}

  /** While the index is being rebuilt it waits, and in the end fails with `unavailable`. */
  async run<Reply = null>(script: Script, ...args: Argument[]): Promise<Reply> {
    const deadline = performance.now() + this.waitMs;
    for (;;) {
      const reply = await viaRedis(this.evaluate(script, [this.rebuild, ...args].map(String)));
      if (reply !== UNBUILT) return reply as Reply;
      if (performance.now() >= deadline) {
        const message = 'the catalogue is being rebuilt from the object store';
        throw new OffshootError('unavailable', message);
      }
      await sleep(POLL_MS);
    }
  }

  /** One plain command, on a key without its prefix. */
  command<Reply = null>(name: string, key: string, ...args: Argument[]): Promise<Reply> {
    return this.run<Reply>(COMMAND, name, key, ...args);
  }

  /** By Redis's clock, which is the one that all replicas share. */
  nowMs(): Promise<number> {
    return this.run<number>(NOW);
  }

  private evaluate({ source, sha }: Script, args: string[]): Promise<unknown> {
    return this.redis.call('EVALSHA', [sha, 0, ...args]).catch((error: Error) => {
      if (!error.message.startsWith('NOSCRIPT')) throw error;
      return this.redis.call('EVAL', [source, 0, ...args]);
    });
  }
}

const COMMAND = script('return call(unpack(ARGV))');
const NOW = script('return now');
