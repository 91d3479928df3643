import { viaRedis, type Redis } from '@offshoot/redis';

const PRELUDE = `
local input = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local nowUs = time[1] * 1000000 + time[2]
local now = math.floor(nowUs / 1000)
`;

/** Runs Lua atomically, with `input` as a table. The client resends after a reconnect, so it may run twice. */
export const runScript = <Result>(redis: Redis, source: string, input: object) =>
  viaRedis(redis.eval(PRELUDE + source, 0, JSON.stringify(input)) as Promise<Result>);
