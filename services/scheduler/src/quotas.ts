import { OffshootError, type GuestsInUse, type Quota, type Sandbox } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { keys } from './keys';
import type { Scripts } from './scripts';

const IN_USE = `
local function inUse(of)
  local vcpus, memoryMib = unpack(redis.call('HMGET', of.use, '+vcpus', '+memoryMib'))
  return {
    sandboxes = redis.call('ZCARD', of.all), runningSandboxes = math.max(0, redis.call('HLEN', of.use) - 2),
    vcpus = tonumber(vcpus) or 0, memoryMib = tonumber(memoryMib) or 0,
  }
end`;

/** The first limit that a demand would break, as `<name> <limit> <used> <more>`. */
export const EXCESS = `${IN_USE}
local function excess(demand)
  local used = inUse(demand)
  for _, each in ipairs(demand.limits) do
    if used[each.name] + each.more > each.limit then
      return string.format('%s %d %d %d', each.name, each.limit, used[each.name], each.more)
    end
  end
end`;

const keysOf = (project: string) => ({ use: keys.use(project), all: keys.project(project) });

type Demander = Pick<Sandbox, 'project' | 'vcpus' | 'memoryMib'>;

/** What `count` more guests like this one take, of the things that the quota limits. */
export function demandOf(
  { project, vcpus, memoryMib }: Demander,
  quota: Quota | undefined,
  { isNew, count = 1 }: { isNew: boolean; count?: number },
) {
  const each: GuestsInUse = { sandboxes: Number(isNew), runningSandboxes: 1, vcpus, memoryMib };
  const limits = (Object.keys(each) as (keyof GuestsInUse)[])
    .map((name) => ({ name, limit: quota?.[name] ?? null, more: each[name] * count }))
    .filter(({ limit, more }) => limit !== null && more > 0);
  return limits.length > 0 ? { ...keysOf(project), limits } : undefined;
}

export function overQuota(project: string, excess: string): OffshootError {
  const [name, limit, used, more] = excess.split(' ');
  const facts = `it has ${used} in use, and this needs ${more} more`;
  return new OffshootError(
    'quota_exceeded',
    `the quota "${name}" of project ${project} is ${limit}: ${facts}`,
  );
}

/** What each project's sandboxes take. A start is held to its quota in the write of its record. */
export class Quotas {
  constructor(private readonly scripts: Scripts) {}

  async inUse(project: string): Promise<GuestsInUse> {
    const source = `${IN_USE} return cjson.encode(inUse(input))`;
    return JSON.parse(await this.scripts.run<string>(source, keysOf(project))) as GuestsInUse;
  }

  async guestsOf(project: string): Promise<string[]> {
    const fields = await viaRedis(this.scripts.redis.hkeys(keys.use(project)));
    return fields.filter((field) => !field.startsWith('+'));
  }

  /** Refuses a fork or a group that cannot fit, before a parent is stalled. It reserves nothing. */
  async requireRoom(each: Demander, quota: Quota | undefined, count: number): Promise<void> {
    const demand = demandOf(each, quota, { isNew: true, count });
    const over =
      demand && (await this.scripts.run<string>(`${EXCESS} return excess(input)`, demand));
    if (over) throw overQuota(each.project, over);
  }
}
