import { viaRedis, type Redis } from '@offshoot/redis';

/** Starts every key that the replicas share in Redis. The version is that of their formats. */
export const PREFIX = 'image-cache:v1:';

/** Runs a Lua script in which `PREFIX` is defined. The client may resend it, so it must be safe to repeat. */
export async function runScript<Result>(
  redis: Redis,
  source: string,
  ...args: (string | number)[]
): Promise<Result> {
  return (await viaRedis(
    redis.eval(`local PREFIX = '${PREFIX}'\n${source}`, 0, ...args),
  )) as Result;
}

/** Lets one replica do a chore in each period. One that fails is left to the next period. */
export async function isOurChore(redis: Redis, name: string, periodMs: number): Promise<boolean> {
  return (await viaRedis(redis.set(`${PREFIX}chore:${name}`, '', 'PX', periodMs, 'NX'))) !== null;
}
