import { OffshootError } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import * as z from 'zod';
import type { Replicas } from '../replicas';
import { PREFIX, runScript } from '../shared-state';

/** How long an upload stays after it was last written or asked about. */
export const KEPT_MS = 3600_000;
/** How long it stays after its job: the next image of a series often shares its layers. */
export const SPENT_KEPT_MS = 5 * 60_000;
/** What even an empty file counts for, which bounds their number too. */
export const MIN_CHARGE_BYTES = 64 * 1024;
/** A pin lasts this long unless it is renewed. */
export const PIN_MS = 5 * 60_000;
const MAX_ARRIVALS = 256;

/** A stored format. Each arrival has an `object` of its own, so a late delete cannot hit a later one. */
const entry = z.object({ sizeBytes: z.int(), object: z.string() });
export type Entry = z.infer<typeof entry>;

/**
 * Under `uploads:PROJECT:`, by digest: `files` has the entries, `wanted` when each was last asked
 * about, `expiry` when it goes, and `spent` those that a job is done with. `charged` is their bytes,
 * `pins:DIGEST` has the jobs that hold one, and `arrivals` the room that is reserved. An arrival
 * counts only while its replica's process lives.
 */
const OF_PROJECT = `
local project, now = ARGV[1], tonumber(ARGV[2])
local function key(name) return PREFIX .. 'uploads:' .. project .. ':' .. name end
local function charge(text) return math.max(cjson.decode(text).sizeBytes, ${MIN_CHARGE_BYTES}) end
local function whole(number) return string.format('%.0f', number) end
local function want(digest)
  local found = redis.call('HGET', key('files'), digest)
  if not found then return false end
  redis.call('HSET', key('wanted'), digest, whole(now))
  redis.call('ZADD', key('expiry'), whole(now + ${KEPT_MS}), digest)
  redis.call('ZREM', key('spent'), digest)
  return found
end
local function remove(digest, removed)
  local found = redis.call('HGET', key('files'), digest)
  if not found then return end
  redis.call('HDEL', key('files'), digest)
  redis.call('HDEL', key('wanted'), digest)
  redis.call('ZREM', key('expiry'), digest)
  redis.call('ZREM', key('spent'), digest)
  redis.call('DECRBY', key('charged'), whole(charge(found)))
  table.insert(removed, {digest, found})
end
local function isPinned(digest) return redis.call('ZCOUNT', key('pins:' .. digest), whole(now), '+inf') > 0 end
local function arrivals()
  local fields, live = redis.call('HGETALL', key('arrivals')), {}
  for i = 1, #fields, 2 do
    local arrival = cjson.decode(fields[i + 1])
    if redis.call('GET', PREFIX .. 'alive:' .. arrival.replicaId) == arrival.life then
      live[fields[i]] = arrival
    else
      redis.call('HDEL', key('arrivals'), fields[i])
    end
  end
  return live
end
`;
const WANT = `${OF_PROJECT}
local found = {}
for i = 3, #ARGV do table.insert(found, want(ARGV[i])) end
return found`;
const BEGIN = `${OF_PROJECT}
local name, live, count = ARGV[3], arrivals(), 0
if live[name] and live[name].replicaId ~= ARGV[5] then return live[name].replicaId end
for other in pairs(live) do if other ~= name then count = count + 1 end end
if count >= ${MAX_ARRIVALS} then return false end
redis.call('HSET', key('arrivals'), name, ARGV[4])
return cjson.decode(ARGV[4]).replicaId`;
const RESERVE = `${OF_PROJECT}
local name, ours, removed = ARGV[3], cjson.decode(ARGV[4]), {}
local live, room = arrivals(), tonumber(ARGV[5]) - ours.bytes
for other, arrival in pairs(live) do if other ~= name then room = room - arrival.bytes end end
local function fits() return tonumber(redis.call('GET', key('charged')) or 0) <= room end
if not fits() then
  for _, digest in ipairs(redis.call('ZRANGE', key('spent'), 0, -1)) do
    if fits() then break end
    if not isPinned(digest) then remove(digest, removed) end
  end
end
if not fits() then return {0, removed} end
if not live[name] or live[name].life == ours.life then redis.call('HSET', key('arrivals'), name, ARGV[4]) end
return {1, removed}`;
const END = `${OF_PROJECT}
local arrival = redis.call('HGET', key('arrivals'), ARGV[3])
if arrival and cjson.decode(arrival).life == ARGV[4] then redis.call('HDEL', key('arrivals'), ARGV[3]) end`;
const ADD = `${OF_PROJECT}
if redis.call('HSETNX', key('files'), ARGV[3], ARGV[4]) == 1 then
  redis.call('INCRBY', key('charged'), whole(charge(ARGV[4])))
  redis.call('SADD', PREFIX .. 'upload-projects', project)
end
redis.call('HDEL', key('arrivals'), ARGV[5])
return want(ARGV[3])`;
const PIN = `${OF_PROJECT}
for i = 4, #ARGV do
  redis.call('ZADD', key('pins:' .. ARGV[i]), whole(now + ${PIN_MS}), ARGV[3])
  redis.call('PEXPIRE', key('pins:' .. ARGV[i]), ${PIN_MS})
end`;
const UNPIN = `${OF_PROJECT}
local holder, since, kept, removed = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), {}
for i = 6, #ARGV do
  local digest = ARGV[i]
  redis.call('ZREM', key('pins:' .. digest), holder)
  local wanted = tonumber(redis.call('HGET', key('wanted'), digest))
  if kept < 0 then
    want(digest)
  elseif wanted and wanted <= since then
    redis.call('ZADD', key('spent'), whole(wanted), digest)
    local expiry = math.min(now + kept, tonumber(redis.call('ZSCORE', key('expiry'), digest)))
    redis.call('ZADD', key('expiry'), whole(expiry), digest)
    if expiry <= now and not isPinned(digest) then remove(digest, removed) end
  end
end
return removed`;
const EXPIRE = `${OF_PROJECT}
local removed = {}
for _, digest in ipairs(redis.call('ZRANGEBYSCORE', key('expiry'), '-inf', whole(now), 'LIMIT', 0, 10000)) do
  if not isPinned(digest) then remove(digest, removed) end
end
return removed`;
const FORGET = `${OF_PROJECT}
local found, removed = redis.call('HGET', key('files'), ARGV[3]), {}
if found and cjson.decode(found).object == ARGV[4] then remove(ARGV[3], removed) end
return removed`;

/** An upload that the ledger has dropped, whose object and copies are still to delete. */
export interface Removed extends Entry {
  project: string;
  digest: string;
}

const entryOf = (text: string) => entry.parse(JSON.parse(text));

/** Which uploads each project has and is sending, and when each goes. It keeps the project's bound. */
export class UploadLedger {
  constructor(
    private readonly redis: Redis,
    private readonly replica: Pick<Replicas, 'id' | 'life'>,
    readonly maxProjectBytes: number,
  ) {}

  async find(project: string, digests: string[]): Promise<(Entry | null)[]> {
    if (digests.length === 0) return [];
    const texts = await viaRedis(this.redis.hmget(`${PREFIX}uploads:${project}:files`, ...digests));
    return texts.map((text) => (text === null ? null : entryOf(text)));
  }

  /** Keeps these for the full time from now, and says which of them are there. */
  async want(project: string, digests: string[]): Promise<boolean[]> {
    if (digests.length === 0) return [];
    return (await this.run<(string | null)[]>(WANT, project, ...digests)).map(Boolean);
  }

  /** The replica that takes the arrival `name`: this one, unless a live one other than `failedId` does. */
  async begin(project: string, name: string, failedId = ''): Promise<string> {
    const taker = await this.run<string | null>(BEGIN, project, name, this.arrival(0), failedId);
    if (taker) return taker;
    throw new OffshootError(
      'limit_exceeded',
      `a project has at most ${MAX_ARRIVALS} unfinished uploads`,
    );
  }

  /** Spent uploads make way, the oldest first. */
  async reserve(project: string, name: string, bytes: number) {
    const args = [name, this.arrival(bytes), this.maxProjectBytes];
    const [fits, removed] = await this.run<[number, string[][]]>(RESERVE, project, ...args);
    return { fits: fits === 1, removed: this.removed(project, removed) };
  }

  async end(project: string, name: string): Promise<void> {
    await this.run(END, project, name, this.replica.life);
  }

  /** Turns an arrival's room into an upload. Resolves with the entry that stands, which may be a twin's. */
  async add(project: string, digest: string, added: Entry, name: string): Promise<Entry> {
    return entryOf(await this.run<string>(ADD, project, digest, JSON.stringify(added), name));
  }

  async pin(project: string, holder: string, digests: string[]): Promise<void> {
    await this.run(PIN, project, holder, ...digests);
  }

  /** Cuts their stay to `keptMs`, unless somebody has asked after `sinceMs`. Null gives the full time. */
  async unpin(
    project: string,
    holder: string,
    digests: string[],
    sinceMs: number,
    keptMs: number | null,
  ) {
    return this.removed(
      project,
      await this.run(UNPIN, project, holder, sinceMs, keptMs ?? -1, ...digests),
    );
  }

  async forget(project: string, digest: string, { object }: Entry): Promise<Removed[]> {
    return this.removed(project, await this.run(FORGET, project, digest, object));
  }

  async *expire(): AsyncGenerator<Removed[]> {
    for (const project of await viaRedis(this.redis.smembers(`${PREFIX}upload-projects`))) {
      yield this.removed(project, await this.run(EXPIRE, project));
    }
  }

  private arrival(bytes: number): string {
    return JSON.stringify({ replicaId: this.replica.id, life: this.replica.life, bytes });
  }

  private removed(project: string, pairs: string[][]): Removed[] {
    return pairs.map(([digest = '', text = '']) => ({ project, digest, ...entryOf(text) }));
  }

  private run<Result>(source: string, project: string, ...args: (string | number)[]) {
    return runScript<Result>(this.redis, source, project, Date.now(), ...args);
  }
}
