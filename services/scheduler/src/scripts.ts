import { viaRedis, type Redis } from '@offshoot/redis';
import { keys } from './keys';
import type { Limits } from './limits';

/** The Lua expression for a key that has a variable part. */
export const luaKey = (key: (part: string) => string, variable: string) =>
  `'${key('')}' .. ${variable}`;

/**
 * What every script may use. All judgements of time are by Redis's clock, so that replicas agree,
 * and silence counts against a node only while some replica was there to hear it. A node that
 * has been mourned stays dead until it is heard, and a dead replica's tickets hold up nobody.
 */
const prelude = ({ suspectMs, outageMs, graceMs }: Limits) => `
local input = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function listenedMs()
  local since = redis.call('HMGET', '${keys.cluster}', 'tickMs', 'listeningMs')
  if not since[1] or now - since[1] > ${outageMs} then return 0 end
  return now - since[2]
end
local function isDead(nodeId)
  local expiresMs, mourned = unpack(redis.call('HMGET', ${luaKey(keys.node, 'nodeId')}, 'expiresMs', 'mourned'))
  return not expiresMs or mourned ~= false or (now > tonumber(expiresMs) and listenedMs() > ${graceMs})
end
local function isUnheard(seenMs) return now - seenMs > ${suspectMs} end
local function isPresent(holder)
  return holder and redis.call('EXISTS', ${luaKey(keys.replica, "string.match(holder, '%S*')")}) == 1
end
local function aheadOf(ticket)
  for _ = 1, 1000 do
    local first = redis.call('ZRANGE', '${keys.queue}', 0, 0)[1]
    if not first or isPresent(first) then break end
    redis.call('ZREM', '${keys.queue}', first)
  end
  return redis.call('ZRANK', '${keys.queue}', ticket) or redis.call('ZCARD', '${keys.queue}')
end
`;

let defined = 0;

/** Runs Lua scripts, each atomically. The client resends after a reconnect, so each may run twice. */
export class Scripts {
  private readonly prelude: string;
  private readonly names = new Map<string, string>();

  constructor(
    readonly redis: Redis,
    readonly limits: Limits,
  ) {
    this.prelude = prelude(limits);
  }

  /** The script gets `input` as a table, without its undefined fields, and `texts` from ARGV[2] on. */
  run<Result>(source: string, input: object = {}, ...texts: string[]): Promise<Result> {
    let name = this.names.get(source);
    if (name === undefined) {
      name = `script${++defined}`;
      // The client sends its text once on each connection, and its hash from then on.
      this.redis.defineCommand(name, { numberOfKeys: 0, lua: this.prelude + source });
      this.names.set(source, name);
    }
    const script = Reflect.get(this.redis, name) as (...words: string[]) => Promise<Result>;
    return viaRedis(script.call(this.redis, JSON.stringify(input), ...texts));
  }
}
