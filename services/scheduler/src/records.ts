import {
  OffshootError,
  type ParsedRequestOf,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { currentTraceparent, inSpan } from '@offshoot/telemetry';
import { z } from 'zod';
import { keys } from './keys';
import type { OutboxEntry } from './outbox';
import { applyChange, isAtRest, sandboxRecord, type Change, type SandboxRecord } from './record';

/** As long as an idempotency key lasts, so that a late retry still finds what it made. */
const TOMBSTONE_SECONDS = 24 * 3600;
const SCAN_PAGE = 200;
/** A list with a rare filter returns a short page and a cursor rather than read on for ever. */
const MAX_SCANNED = 5000;

/**
 * Writes a record, its indexes and its event together, if nobody has changed it since it was read.
 * The client resends after a reconnect, so finding this very record is a success.
 */
const SAVE = `
local id, expected, sequence, record, state, listed, deadline, unsettled, event = unpack(ARGV)
local stored = redis.call('HMGET', KEYS[1], 'sequence', 'record')
if stored[2] == record then return 1 end
if (stored[1] or '0') ~= expected then return 0 end
redis.call('HSET', KEYS[1], 'sequence', sequence, 'record', record)
if state == 'deleted' then
  redis.call('EXPIRE', KEYS[1], ${TOMBSTONE_SECONDS})
  redis.call('ZREM', KEYS[2], listed)
else
  redis.call('PERSIST', KEYS[1])
  redis.call('ZADD', KEYS[2], 0, listed)
end
redis.call((state == 'deleted' or state == 'paused') and 'SREM' or 'SADD', KEYS[3], id)
if deadline == '' then redis.call('ZREM', KEYS[4], id) else redis.call('ZADD', KEYS[4], deadline, id) end
redis.call(unsettled == '1' and 'SADD' or 'SREM', KEYS[5], id)
if event ~= '' then redis.call('RPUSH', KEYS[6], event) end
return 1`;

/** A stored format. */
const openFork = z.object({ version: z.literal(1), nodeId: z.string(), count: z.number() });
export type OpenFork = Omit<z.infer<typeof openFork>, 'version'>;

const listed = ({ createdAt, id }: Sandbox) => `${createdAt} ${id}`;

/** Sandbox records in Redis, which syncs each write before it answers. */
export class Records {
  /** `onEvent` hears that the outbox has grown. */
  constructor(
    private readonly redis: Redis,
    private readonly onEvent: () => void,
  ) {}

  async find(id: string): Promise<SandboxRecord | null> {
    const json = await viaRedis(this.redis.hget(keys.sandbox(id), 'record'));
    return json === null ? null : sandboxRecord.parse(JSON.parse(json));
  }

  /** Another project's sandbox looks just like one that does not exist. */
  async get(project: string, id: string): Promise<SandboxRecord> {
    const record = await this.find(id);
    if (record?.sandbox.project === project) return record;
    throw new OffshootError('not_found', `there is no sandbox ${JSON.stringify(id)}`);
  }

  async save(before: SandboxRecord, change: Change = {}): Promise<SandboxRecord> {
    const { record, event } = applyChange(before, change, new Date());
    const { sandbox } = record;
    const { id, state, deadline } = sandbox;
    const entry: OutboxEntry | null = event && { event, traceparent: currentTraceparent() };
    const touched = [
      ...[keys.sandbox(id), keys.project(sandbox.project), keys.onNode(sandbox.nodeId)],
      ...[keys.deadlines, keys.unsettled, keys.outbox],
    ];
    const values = [
      ...[id, before.sandbox.sequence, sandbox.sequence, JSON.stringify(record), state],
      listed(sandbox),
      state === 'running' && deadline !== null ? Date.parse(deadline) : '',
      isAtRest(state) ? 0 : 1,
      entry ? JSON.stringify(entry) : '',
    ];
    const saved = await inSpan(`record ${state}`, () =>
      viaRedis(this.redis.eval(SAVE, touched.length, ...touched, ...values)),
    );
    if (saved !== 1) throw new OffshootError('unavailable', `sandbox ${id} changed meanwhile`);
    if (event) this.onEvent();
    return record;
  }

  /** Oldest first. */
  async list(
    project: string,
    { state, labels = {}, limit, after }: ParsedRequestOf<'sandbox.list'>,
  ): Promise<ResultOf<'sandbox.list'>> {
    const matches = (sandbox: Sandbox) =>
      sandbox.state !== 'deleted' &&
      (state === undefined || sandbox.state === state) &&
      Object.entries(labels).every(([name, value]) => sandbox.labels[name] === value);
    const sandboxes: Sandbox[] = [];
    let cursor = after;
    for (let scanned = 0; scanned < MAX_SCANNED; scanned += SCAN_PAGE) {
      const from = cursor === undefined ? '-' : `(${cursor}`;
      const page = await viaRedis(
        this.redis.zrangebylex(keys.project(project), from, '+', 'LIMIT', 0, SCAN_PAGE),
      );
      const records = await Promise.all(page.map((entry) => this.find(entry.replace(/.* /, ''))));
      for (const [index, record] of records.entries()) {
        if (record && matches(record.sandbox)) {
          if (sandboxes.length === limit) return { sandboxes, next: cursor ?? null };
          sandboxes.push(record.sandbox);
        }
        cursor = page[index];
      }
      if (page.length < SCAN_PAGE) return { sandboxes, next: null };
    }
    return { sandboxes, next: cursor ?? null };
  }

  async beginFork(operationId: string, fork: OpenFork): Promise<void> {
    await viaRedis(
      this.redis.hset(keys.forks, operationId, JSON.stringify({ version: 1, ...fork })),
    );
  }

  async closeFork(operationId: string): Promise<void> {
    await viaRedis(this.redis.hdel(keys.forks, operationId));
  }

  async openFork(operationId: string): Promise<OpenFork | null> {
    const json = await viaRedis(this.redis.hget(keys.forks, operationId));
    return json === null ? null : openFork.parse(JSON.parse(json));
  }

  openForks(): Promise<string[]> {
    return viaRedis(this.redis.hkeys(keys.forks));
  }

  onNode(nodeId: string): Promise<string[]> {
    return viaRedis(this.redis.smembers(keys.onNode(nodeId)));
  }

  unsettled(): Promise<string[]> {
    return viaRedis(this.redis.smembers(keys.unsettled));
  }

  overdue(now: Date): Promise<string[]> {
    return viaRedis(this.redis.zrangebyscore(keys.deadlines, '-inf', now.getTime()));
  }
}
