import { OffshootError } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { KeyedQueue } from '@offshoot/service';
import * as z from 'zod';
import { CLAIM_MS } from './agenda';
import { APPLY } from './indexes';
import { keys } from './keys';
import type { Replica } from './replica';
import { luaKey, type Scripts } from './scripts';

/** A stored format. */
const openFork = z.object({
  version: z.literal(1),
  count: z.number(),
  /** The node that has the snapshot which the children start from. */
  nodeId: z.string(),
  /** That snapshot, if it was made for this fork. */
  forkPointId: z.string().optional(),
  /** The parent, if the snapshot is its own pause. */
  pinnedOf: z.string().optional(),
  /** It is the start of a group, whose members may come from a template that was made for it. */
  group: z.object({ project: z.string(), ownTemplate: z.string().nullable() }).optional(),
  holder: z.string().default(''),
});
type Fields = Omit<z.infer<typeof openFork>, 'version' | 'holder'>;

/** `json` is the exact stored text. Each write for the fork is on condition that it still is. */
export interface OpenFork extends Fields {
  operationId: string;
  json: string;
}

const READ = `
local json = redis.call('HGET', '${keys.forks}', input.operationId)
local holder = json and cjson.decode(json).holder
return {json, isPresent(holder) and holder or false}`;

const SWAP = `
local id = input.operationId
local json = redis.call('HGET', '${keys.forks}', id) or nil
if json == input.to then return 1 end
if json ~= input.from then return 0 end
for sandboxId, sequence in pairs(input.ifUnchanged or {}) do
  if (redis.call('HGET', ${luaKey(keys.sandbox, 'sandboxId')}, 'sequence') or '0') ~= sequence then return 0 end
end
redis.call('HSET', '${keys.forks}', id, input.to)
redis.call('ZADD', '${keys.agenda}', now + ${CLAIM_MS}, 'fork ' .. id)
if input.pin then redis.call('HSET', input.pin.key, id, input.pin.snapshotId) end
return 1`;

const CLOSE = `${APPLY}
local id = input.operationId
local json = redis.call('HGET', '${keys.forks}', id)
if json and json ~= input.json then return 0 end
redis.call('HDEL', '${keys.forks}', id)
redis.call('ZREM', '${keys.agenda}', 'fork ' .. id)
if input.pins then redis.call('HDEL', input.pins, id) end
if json then apply(input.along) end
return json and 1 or 0`;

/** The forks that have neither completed nor been undone. One replica at a time holds each. */
export class OpenForks {
  /** The tries of one fork take turns here. */
  readonly turns = new KeyedQueue();

  constructor(
    private readonly scripts: Scripts,
    private readonly replica: Replica,
  ) {}

  /** What to open, under our name. */
  draft(operationId: string, fields: Fields): OpenFork {
    return this.named({ ...fields, operationId }, this.replica.mark());
  }

  /** False if it is open already, or if a sandbox of `ifUnchanged` no longer has that sequence. */
  async open(fork: OpenFork, ifUnchanged: Record<string, string>, snapshotId: string) {
    const { operationId, json, pinnedOf } = fork;
    const pin = pinnedOf === undefined ? undefined : { key: keys.pins(pinnedOf), snapshotId };
    return (await this.scripts.run(SWAP, { operationId, to: json, ifUnchanged, pin })) === 1;
  }

  /** Takes a fork that its holder has left. Null if it is not open; `held` if another is at it. */
  async takeOver(operationId: string): Promise<OpenFork | 'held' | null> {
    const [json, holder] = await this.scripts.run<(string | null)[]>(READ, { operationId });
    if (!json) return null;
    if (holder && !this.replica.owns(holder)) return 'held';
    const ours = this.draft(operationId, openFork.parse(JSON.parse(json)));
    const taken = await this.scripts.run(SWAP, { operationId, from: json, to: ours.json });
    return taken === 1 ? ours : 'held';
  }

  async isOpen(operationId: string): Promise<boolean> {
    return (await viaRedis(this.scripts.redis.hexists(keys.forks, operationId))) === 1;
  }

  /** Leaves the fork for any replica to undo. */
  leave(fork: OpenFork): void {
    const input = { operationId: fork.operationId, from: fork.json, to: this.named(fork, '').json };
    this.replica.letGo(() => this.scripts.run(SWAP, input));
  }

  /** Fails unless the fork was still ours. The commands `along` run only if it was. */
  async close({ operationId, json, pinnedOf }: OpenFork, along: string[][] = []): Promise<void> {
    const pins = pinnedOf === undefined ? undefined : keys.pins(pinnedOf);
    if ((await this.scripts.run(CLOSE, { operationId, json, pins, along })) === 1) return;
    throw new OffshootError('unavailable', 'the fork was interrupted');
  }

  /** The snapshots of a sandbox that children may be starting from. */
  pinned(sandboxId: string): Promise<string[]> {
    return viaRedis(this.scripts.redis.hvals(keys.pins(sandboxId)));
  }

  private named(fork: Omit<OpenFork, 'json'>, holder: string): OpenFork {
    return { ...fork, json: JSON.stringify(openFork.parse({ ...fork, version: 1, holder })) };
  }
}
