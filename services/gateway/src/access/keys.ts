import { hash } from 'node:crypto';
import {
  apiKey,
  noSuch,
  OffshootError,
  type ApiKey,
  type ParsedRequestOf,
  type Quota,
  type ResultOf,
} from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import * as z from 'zod';
import { APPEND, lineOf } from './audit';
import { inRedis } from './places';
import { parseProject } from './projects';
import { runScript } from './script';

const MAX_KEYS = 100_000;
/** How long a key is still listed after it has expired or been revoked. */
const ENDED_KEPT_MS = 7 * 24 * 3600_000;

/** A stored format. A secret has 160 random bits, so a plain hash hides it. */
const storedKey = apiKey.extend({ version: z.literal(1), sha256: z.string() });
const parseKey = (json: string) => storedKey.parse(JSON.parse(json));

/** Writes a record that still reads `input.old`, and gives the record that is there afterwards. */
const SAVE = `${APPEND}
local found = redis.call('GET', input.record) or ''
if found ~= input.old then return found end
for _, id in ipairs(redis.call('ZRANGE', input.ends, 0, now, 'BYSCORE', 'LIMIT', 0, 100)) do
  redis.call('ZREM', input.ends, id)
  redis.call('ZREM', input.all, id)
end
if found == '' and redis.call('ZCARD', input.all) >= ${MAX_KEYS} then return false end
redis.call('MSET', input.record, input.json, input.secret, input.id)
redis.call('ZADD', input.all, input.createdMs, input.id)
if input.forgottenMs then
  redis.call('ZADD', input.ends, input.forgottenMs, input.id)
  redis.call('PEXPIREAT', input.record, input.forgottenMs)
  redis.call('PEXPIREAT', input.secret, input.forgottenMs)
end
audit(input.line)
return input.json`;

/**
 * Gives a key, its project, and whether the project's rate has room for one more request. The rate
 * is kept as the time by which the requests so far will have been earned, at most a second ahead.
 */
const PRESENT = `
local id = input.id or redis.call('GET', input.secret)
local json = id and redis.call('GET', '${inRedis.key('')}' .. id)
if not json then return false end
local key = cjson.decode(json)
local project = redis.call('HGET', '${inRedis.projects}', key.project)
local rate = project and tonumber(cjson.decode(project).quota.requestsPerSecond)
local hasEnded = key.revokedAt ~= cjson.null or (key.expiresAt ~= cjson.null and key.expiresAt <= input.at)
if not rate or hasEnded then return { json, project, 1 } end
local place = '${inRedis.rate('')}' .. key.project
local earnedUs = math.max(nowUs, tonumber(redis.call('GET', place)) or 0) + math.floor(1000000 / rate)
if earnedUs - nowUs > 1000000 then return { json, project, 0 } end
redis.call('SET', place, string.format('%d', earnedUs), 'PX', 2000)
return { json, project, 1 }`;

/** Why a key no longer works, if it does not. */
export function endOf({ revokedAt, expiresAt }: ApiKey): string | undefined {
  if (revokedAt) return `was revoked at ${revokedAt}`;
  return expiresAt && Date.parse(expiresAt) <= Date.now() ? `expired at ${expiresAt}` : undefined;
}

export interface Presented {
  key: ApiKey;
  quota: Quota;
  inRate: boolean;
}

/** The keys of all projects, but not the root key, which is a setting. */
export class Keys {
  constructor(private readonly redis: Redis) {}

  /** Counts as a request of the key's project. */
  async present(by: { secret: string } | { id: string }): Promise<Presented | null> {
    const known = 'id' in by ? by : { secret: inRedis.secret(hash('sha256', by.secret)) };
    const input = { ...known, at: new Date().toISOString() };
    const found = await runScript<[string, string | null, number] | null>(
      this.redis,
      PRESENT,
      input,
    );
    if (!found) return null;
    const key = apiKey.parse(parseKey(found[0]));
    const quota = parseProject(key.project, found[1])?.quota;
    return quota ? { key, quota, inRate: found[2] === 1 } : null;
  }

  async find(id: string): Promise<ApiKey | null> {
    const json = await viaRedis(this.redis.get(inRedis.key(id)));
    return json === null ? null : apiKey.parse(parseKey(json));
  }

  /** If there is a key of this id, that is given instead. */
  add(key: ApiKey, secret: string): Promise<ApiKey> {
    const detail = key.scopes.join(' ') + (key.sandboxId ? ` on ${key.sandboxId}` : '');
    const record = { ...key, version: 1 as const, sha256: hash('sha256', secret) };
    return this.save('', record, { keyId: key.createdBy, operation: 'key.create', detail });
  }

  async revoke(id: string, keyId: string): Promise<ApiKey> {
    const old = await viaRedis(this.redis.get(inRedis.key(id)));
    if (old === null) throw noSuch('key', id);
    const found = parseKey(old);
    if (found.revokedAt) return apiKey.parse(found);
    const record = { ...found, revokedAt: new Date().toISOString() };
    return this.save(old, record, { keyId, operation: 'key.revoke' });
  }

  async list(
    project: string,
    { limit, after }: ParsedRequestOf<'key.list'>,
  ): Promise<ResultOf<'key.list'>> {
    const all = inRedis.keysOf(project);
    const rank = after === undefined ? -1 : await viaRedis(this.redis.zrank(all, after));
    if (rank === null) throw noSuch('key', after ?? '');
    const ids = await viaRedis(this.redis.zrange(all, `${rank + 1}`, `${rank + 1 + limit}`));
    const keys = await Promise.all(ids.slice(0, limit).map((id) => this.find(id)));
    return {
      keys: keys.filter((key) => key !== null),
      next: ids.length > limit ? (ids[limit - 1] ?? null) : null,
    };
  }

  private async save(
    old: string,
    record: z.infer<typeof storedKey>,
    deed: { keyId: string; operation: string; detail?: string },
  ): Promise<ApiKey> {
    const { id, project } = record;
    const endedAt = record.revokedAt ?? record.expiresAt;
    const json = await runScript<string | null>(this.redis, SAVE, {
      id,
      old,
      json: JSON.stringify(record),
      record: inRedis.key(id),
      secret: inRedis.secret(record.sha256),
      all: inRedis.keysOf(project),
      ends: inRedis.keyEndsOf(project),
      createdMs: `${Date.parse(record.createdAt)}`,
      forgottenMs: endedAt ? `${Date.parse(endedAt) + ENDED_KEPT_MS}` : undefined,
      line: lineOf({ ...deed, project, kind: 'admin', target: id }),
    });
    if (json === '') throw noSuch('key', id);
    if (json !== null) return apiKey.parse(parseKey(json));
    const advice = 'one that has ended counts for 7 more days';
    throw new OffshootError('too_large', `a project has at most ${MAX_KEYS} keys; ${advice}`);
  }
}
