import { viaRedis } from '@offshoot/redis';
import { keys } from '../keys';
import type { Replica } from '../replica';
import type { Scripts } from '../scripts';

const JOIN = `
local last = redis.call('ZRANGE', '${keys.groupLine}', -1, -1, 'WITHSCORES')[2] or 0
redis.call('ZADD', '${keys.groupLine}', 'NX', last + 1, input.entry)
local ahead = {}
for _, entry in ipairs(redis.call('ZRANGE', '${keys.groupLine}', 0, -1)) do
  if entry == input.entry then break end
  if isPresent(entry) then table.insert(ahead, entry) else redis.call('ZREM', '${keys.groupLine}', entry) end
end
return ahead`;

export interface Claim {
  project: string;
  count: number;
}

/**
 * The groups that wait for room or are starting, in one order for all replicas. A group starts only
 * in the room that those ahead of it leave, and holds none while it waits, so none can deadlock.
 */
export class Line {
  constructor(
    private readonly scripts: Scripts,
    private readonly replica: Replica,
  ) {}

  /** Keeps a place from the first call of `ahead` until `work` has ended. */
  async hold<T>(claim: Claim, work: (ahead: () => Promise<Claim[]>) => Promise<T>): Promise<T> {
    const entry = `${this.replica.mark()} ${claim.project} ${claim.count}`;
    const ahead = async () =>
      (await this.scripts.run<string[]>(JOIN, { entry })).map((each) => {
        const [project = '', count] = each.split(' ').slice(-2);
        return { project, count: Number(count) };
      });
    try {
      return await work(ahead);
    } finally {
      this.replica.letGo(() => viaRedis(this.scripts.redis.zrem(keys.groupLine, entry)));
    }
  }
}
