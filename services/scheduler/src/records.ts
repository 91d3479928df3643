import { setTimeout as sleep } from 'node:timers/promises';
import { noSuch, OffshootError, STARTING_GUEST_MIB, type Quota } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { untilAvailable } from '@offshoot/service';
import { counter, currentTraceparent, inSpan } from '@offshoot/telemetry';
import { applyChange, type Change } from './change';
import { APPLY, reindex } from './indexes';
import { keys } from './keys';
import { claimsOf, CLASH, inUse } from './mounts';
import type { OutboxEntry } from './outbox';
import { demandOf, EXCESS, overQuota } from './quotas';
import { isAtRest, sandboxRecord, type SandboxRecord } from './record';
import type { Replica } from './replica';
import { luaKey, type Scripts } from './scripts';

/** As long as an idempotency key lasts, so that a late retry still finds what it made. */
export const TOMBSTONE_SECONDS = 24 * 3600;
const FIRST_POLL_MS = 2;
const LONGEST_POLL_MS = 100;

const events = counter('offshoot.scheduler.events', 'Sandboxes that came to rest, by state');

/**
 * Writes a record, its indexes, its event and its turn together, if nobody has changed it since it
 * was read and its other conditions hold. Finding this very record is a success.
 */
const SAVE = `${APPLY}${EXCESS}${CLASH}
local record, event, admit = ARGV[2], ARGV[3], input.admit
local stored = redis.call('HMGET', input.key, 'sequence', 'record')
local node = admit and redis.call('HMGET', ${luaKey(keys.node, 'admit.nodeId')},
  'incarnation', 'state', 'seenMs', 'cordoned', 'slots', 'spareMib') or {}
if stored[2] == record then return {'saved', node[1]} end
if (stored[1] or '0') ~= input.expected then return {'changed'} end
if input.ifDead and not isDead(input.ifDead) then return {'changed'} end
local fork = input.ifFork
if fork and redis.call('HGET', '${keys.forks}', fork.operationId) ~= fork.json then return {'forsaken'} end
local over = input.demand and excess(input.demand)
if over then return {'quota', over} end
local taken = input.claims and clash(input.claims)
if taken then return {'taken', taken} end
if admit then
  if node[2] ~= 'ready' or isUnheard(node[3]) or (node[4] and not admit.returning) then return {'full'} end
  local ahead = admit.returning and 0 or aheadOf(admit.ticket)
  local guests = redis.call('SCARD', ${luaKey(keys.guests, 'admit.nodeId')})
  local starting = redis.call('SCARD', ${luaKey(keys.starting, 'admit.nodeId')})
  if guests + ahead >= tonumber(node[5]) then return {'full'} end
  if (starting + ahead + 1) * ${STARTING_GUEST_MIB} > tonumber(node[6]) then return {'full'} end
  redis.call('ZREM', '${keys.queue}', admit.ticket)
end
redis.call('HSET', input.key, 'sequence', input.sequence, 'record', record, 'holder', input.holder)
apply(input.commands)
if event ~= '' then redis.call('RPUSH', '${keys.outbox}', event) end
return {'saved', node[1]}`;

const READ = `
local stored = redis.call('HMGET', input.key, 'record', 'holder')
return {stored[1], isPresent(stored[2]) and stored[2]}`;

const RELEASE = `
if redis.call('HGET', input.key, 'holder') == input.holder then redis.call('HSET', input.key, 'holder', '') end`;

/** Somebody else changed the record first. What was decided from it must be decided again. */
export class Conflict extends OffshootError {
  constructor(id: string) {
    super('unavailable', `sandbox ${id} changed meanwhile`);
  }
}

export interface Conditions {
  /** Keeps the turn, although the record is at rest. */
  hold?: boolean;
  /** Only if this node's lease and margin are out. */
  ifDead?: string;
  /** Only if this fork is still open, and ours. */
  ifFork?: { operationId: string; json: string };
  /** Only if there is no record. */
  ifAbsent?: boolean;
  /** Only if the project has room for the guest. */
  quota?: Quota;
  /** Redis commands that run if and when the record is written. */
  along?: string[][];
}

export interface Admission {
  nodeId: string;
  /** Its place in the queue. Each start ahead of it has a prior claim to the node's room. */
  ticket: string;
  /** The guest has just left this node, so neither a cordon nor the queue keeps it out. */
  returning: boolean;
}

export const parseRecord = (json: string) => sandboxRecord.parse(JSON.parse(json));

/** Sandbox records in Redis, which syncs each write before it answers. */
export class Records {
  private readonly redis: Redis;
  /** The turns that this replica may hold in Redis. */
  private readonly held = new Map<string, string>();

  /** `onEvent` hears that the outbox has grown. */
  constructor(
    private readonly scripts: Scripts,
    private readonly replica: Replica,
    private readonly onEvent: () => void,
  ) {
    this.redis = scripts.redis;
  }

  async find(id: string): Promise<SandboxRecord | null> {
    const json = await viaRedis(this.redis.hget(keys.sandbox(id), 'record'));
    return json === null ? null : parseRecord(json);
  }

  /** Another project's sandbox looks just like one that does not exist. */
  async get(project: string, id: string): Promise<SandboxRecord> {
    const record = (await this.find(id)) ?? (await this.whole().then(() => this.find(id)));
    if (record?.sandbox.project === project) return record;
    throw noSuch('sandbox', id);
  }

  /** `held` means that another live replica has the sandbox's turn. */
  async peek(id: string): Promise<{ record: SandboxRecord | null; held: boolean }> {
    const [json, holder] = await this.scripts.run<(string | null)[]>(READ, {
      key: keys.sandbox(id),
    });
    return {
      record: json ? parseRecord(json) : null,
      held: !!holder && !this.replica.owns(holder),
    };
  }

  /** The record, once no other live replica has its turn. */
  async whenFree(id: string): Promise<SandboxRecord | null> {
    for (let waitMs = FIRST_POLL_MS; ; waitMs = Math.min(2 * waitMs, LONGEST_POLL_MS)) {
      const { record, held } = await this.peek(id);
      if (!held) return record;
      await sleep(waitMs);
    }
  }

  /** False until the records have been rebuilt, and till then a missing record means nothing. */
  async isWhole(): Promise<boolean> {
    return (await viaRedis(this.redis.hexists(keys.cluster, 'rebuilt'))) === 1;
  }

  /** Waits a while for that. */
  whole(): Promise<void> {
    return untilAvailable(this.scripts.limits.rebuildWaitMs, async () => {
      if (await this.isWhole()) return;
      const message = 'the scheduler is still rebuilding its records from the object store';
      throw new OffshootError('unavailable', message);
    });
  }

  /** A record that is not at rest takes the turn with it, so a turn costs no write of its own. */
  async save(before: SandboxRecord, change: Change, conditions: Conditions = {}) {
    return (await this.write(before, change, conditions)).record;
  }

  /** Saves the intent to start a guest, unless its node has no room for one. */
  async admit(before: SandboxRecord, change: Change, admit: Admission, conditions: Conditions) {
    const { outcome, record, incarnation } = await this.write(before, change, conditions, admit);
    return outcome === 'full' ? null : { intent: record, incarnation };
  }

  /** Ends our turn, if its last write did not. */
  release(id: string): void {
    const holder = this.held.get(id);
    if (!this.held.delete(id)) return;
    this.replica.letGo(() => this.scripts.run(RELEASE, { key: keys.sandbox(id), holder }));
  }

  /** Up to `count` of a project's `<createdAt> <id>`, past the entry `after`. */
  entriesOf(
    project: string,
    count: number,
    { after, newestFirst }: { after?: string; newestFirst?: boolean },
  ): Promise<string[]> {
    const [all, from] = [keys.project(project), after && `(${after}`];
    return viaRedis(
      newestFirst
        ? this.redis.zrevrangebylex(all, from ?? '+', '-', 'LIMIT', 0, count)
        : this.redis.zrangebylex(all, from ?? '-', '+', 'LIMIT', 0, count),
    );
  }

  guestsOf(nodeId: string): Promise<string[]> {
    return viaRedis(this.redis.smembers(keys.guests(nodeId)));
  }

  /** Every sandbox whose state may change if the node dies or returns. */
  dependentsOf(nodeId: string): Promise<string[]> {
    return viaRedis(this.redis.sunion(keys.guests(nodeId), keys.tied(nodeId)));
  }

  private async write(
    before: SandboxRecord,
    change: Change,
    { hold, ifDead, ifFork, ifAbsent, quota, along = [] }: Conditions,
    admit?: Admission,
  ) {
    const { record, event } = applyChange(before, change, new Date());
    const { id, state, sequence } = record.sandbox;
    const key = keys.sandbox(id);
    const holds = hold === true || !isAtRest(state);
    const heldBefore = this.held.get(id);
    const holder = holds ? (heldBefore ?? this.replica.mark()) : '';
    // A write that gets no answer may have happened.
    if (holds) this.held.set(id, holder);
    const lifetime =
      state === 'deleted' ? ['EXPIRE', key, `${TOMBSTONE_SECONDS}`] : ['PERSIST', key];
    const isNew = before.sandbox.state === 'deleted';
    const input = {
      key,
      holder,
      ifDead,
      ifFork,
      admit,
      sequence: String(sequence),
      expected: String(ifAbsent ? 0 : before.sandbox.sequence),
      demand: demandOf(record.sandbox, quota, { isNew }),
      claims: isNew && admit ? claimsOf(record.sandbox) : undefined,
      commands: [lifetime, ...along, ...reindex(before, record)],
    };
    const entry: OutboxEntry | null = event && { event, traceparent: currentTraceparent() };
    const texts = [JSON.stringify(record), entry ? JSON.stringify(entry) : ''];
    const [outcome, detail] = await inSpan(`record ${state}`, () =>
      this.scripts.run<[string, string?]>(SAVE, input, ...texts),
    );
    const free = outcome === 'saved' ? !holds : heldBefore === undefined;
    if (free && this.held.get(id) === (holds ? holder : heldBefore)) this.held.delete(id);
    if (outcome === 'changed') throw new Conflict(id);
    if (outcome === 'quota') throw overQuota(record.sandbox.project, detail ?? '');
    if (outcome === 'taken') throw inUse(detail ?? '');
    if (outcome === 'forsaken') throw new OffshootError('unavailable', 'the fork was interrupted');
    if (event && outcome === 'saved') {
      events.add(1, { type: event.type });
      this.onEvent();
    }
    return { outcome, record, incarnation: detail ?? undefined };
  }
}
