import {
  DEFAULT_PROJECT,
  formatUsd,
  noSuch,
  OffshootError,
  parseUsd,
  project as publicProject,
  type ParsedRequestOf,
  type Project,
  type Quota,
} from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import * as z from 'zod';
import { APPEND, lineOf } from './audit';
import { inRedis } from './places';
import { runScript } from './script';

const MAX_PROJECTS = 1000;
const NO_LIMITS: Quota = {
  sandboxes: null,
  runningSandboxes: null,
  vcpus: null,
  memoryMib: null,
  storageMib: null,
  requestsPerSecond: null,
  budgetUsd: null,
};

/** A stored format. */
const storedProject = publicProject.extend({
  version: z.literal(1),
  /** Of its creation. */
  operationId: z.string().nullable(),
});
type StoredProject = z.infer<typeof storedProject>;

const FIRST: StoredProject = {
  version: 1,
  name: DEFAULT_PROJECT,
  quota: NO_LIMITS,
  createdAt: null,
  operationId: null,
};

/** Writes a record that still reads `input.old`. Gives 'full', 'raced' or 'ok'. */
const SAVE = `${APPEND}
local found = redis.call('HGET', '${inRedis.projects}', input.name) or ''
if found == input.json then return 'ok' end
if found ~= input.old then return 'raced' end
local others = redis.call('HLEN', '${inRedis.projects}') - redis.call('HEXISTS', '${inRedis.projects}', '${DEFAULT_PROJECT}')
if found == '' and input.name ~= '${DEFAULT_PROJECT}' and others + 1 >= ${MAX_PROJECTS} then return 'full' end
redis.call('HSET', '${inRedis.projects}', input.name, input.json)
audit(input.line)
return 'ok'`;

/** The default project has no record until its quota is set. */
export function parseProject(name: string, json: string | null): StoredProject | undefined {
  if (json) return storedProject.parse(JSON.parse(json));
  return name === DEFAULT_PROJECT ? FIRST : undefined;
}

function amended(quota: Quota, change: Partial<Quota> = {}): Quota {
  const { budgetUsd, ...limits } = { ...quota, ...change };
  return { ...limits, budgetUsd: budgetUsd && formatUsd(parseUsd(budgetUsd)) };
}

const described = (change: object = {}) =>
  Object.entries(change)
    .map(([name, value]) => `${name}=${String(value ?? 'none')}`)
    .join(' ') || null;

/** The projects and their quotas. A project is never deleted, since its bills stay. */
export class Projects {
  constructor(private readonly redis: Redis) {}

  async get(name: string): Promise<Project> {
    const found = parseProject(name, await viaRedis(this.redis.hget(inRedis.projects, name)));
    if (!found) throw noSuch('project', name);
    return publicProject.parse(found);
  }

  async all(): Promise<Project[]> {
    const stored = await viaRedis(this.redis.hgetall(inRedis.projects));
    return Object.entries({ [DEFAULT_PROJECT]: '', ...stored })
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .map(([name, json]) => publicProject.parse(parseProject(name, json)));
  }

  create({ name, quota }: ParsedRequestOf<'project.create'>, keyId: string, operationId: string) {
    const deed = { keyId, operation: 'project.create', detail: described(quota) };
    return this.change(name, deed, (found) => {
      if (found?.operationId === operationId) return found;
      if (found) throw new OffshootError('already_exists', `there is a project ${name} already`);
      const createdAt = new Date().toISOString();
      return { version: 1, name, quota: amended(NO_LIMITS, quota), createdAt, operationId };
    });
  }

  setQuota(name: string, change: Partial<Quota>, keyId: string) {
    const deed = { keyId, operation: 'quota.set', detail: described(change) };
    return this.change(name, deed, (found) => {
      if (!found) throw noSuch('project', name);
      return { ...found, quota: amended(found.quota, change) };
    });
  }

  private async change(
    name: string,
    deed: { keyId: string; operation: string; detail: string | null },
    next: (found: StoredProject | undefined) => StoredProject,
  ): Promise<Project> {
    for (;;) {
      const old = (await viaRedis(this.redis.hget(inRedis.projects, name))) ?? '';
      const record = storedProject.parse(next(parseProject(name, old)));
      const line = lineOf({ ...deed, project: name, kind: 'admin', target: name });
      const input = { name, old, json: JSON.stringify(record), line };
      const outcome = await runScript<string>(this.redis, SAVE, input);
      if (outcome === 'ok') return publicProject.parse(record);
      if (outcome === 'full') {
        throw new OffshootError('too_large', `a cluster has at most ${MAX_PROJECTS} projects`);
      }
    }
  }
}
