import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { randomId, token } from '@offshoot/contracts';
import { makeDirDurably, writeDurably } from '@offshoot/durable-fs';
import { viaRedis, type Redis } from '@offshoot/redis';
import * as z from 'zod';
import { PREFIX, runScript } from './shared-state';

/** A replica that has not renewed its entry for this long counts as dead. */
export const REPLICA_LEASE_MS = 8000;
export const RENEWALS_PER_LEASE = 4;

/** A stored format, in the replica's folder. */
const identity = z.object({ version: z.literal(1), id: token });

/** `replicas` has each id's URL. `alive:ID` names the process, and expires by Redis's clock. */
const RENEW = `
redis.call('HSET', PREFIX .. 'replicas', ARGV[1], ARGV[2])
redis.call('SET', PREFIX .. 'alive:' .. ARGV[1], ARGV[3], 'PX', ARGV[4])
local all, alive = redis.call('HGETALL', PREFIX .. 'replicas'), {}
for i = 1, #all, 2 do
  if redis.call('EXISTS', PREFIX .. 'alive:' .. all[i]) == 1 then
    table.insert(alive, {all[i], all[i + 1]})
  else
    redis.call('HDEL', PREFIX .. 'replicas', all[i])
  end
end
return alive`;

/** The id goes with the folder, so that a restarted replica is asked for the blobs that it has cached. */
export async function replicaIdIn(dir: string): Promise<string> {
  const path = join(dir, 'replica.json');
  try {
    return identity.parse(JSON.parse(await readFile(path, 'utf8'))).id;
  } catch {
    // A new folder, or a damaged file. Any id will do.
    const id = randomId();
    await makeDirDurably(dir);
    await writeDurably(path, JSON.stringify({ version: 1, id }));
    return id;
  }
}

/** This replica's place among those that are alive. */
export class Replicas {
  /** Tells this process from an earlier one with the same id. */
  readonly life = randomId();
  private others: { id: string; url: string }[] = [];
  private renewedAtMs = -Infinity;
  private inTouchSinceMs = Infinity;

  constructor(
    private readonly redis: Redis,
    readonly id: string,
    private readonly url: string,
    private readonly leaseMs: number,
  ) {}

  /** As Redis last said, so that nodes are still told while it is away. */
  get alive(): { id: string; url: string }[] {
    return [{ id: this.id, url: this.url }, ...this.others];
  }

  /**
   * Whether a missing entry means a dead replica. After an outage of Redis all entries have expired,
   * and the others need time to renew theirs.
   */
  get mayJudge(): boolean {
    const now = performance.now();
    return now - this.renewedAtMs < this.leaseMs && now - this.inTouchSinceMs > this.leaseMs / 2;
  }

  async renew(): Promise<void> {
    const { redis, id, url, life, leaseMs } = this;
    const alive = await runScript<[string, string][]>(redis, RENEW, id, url, life, leaseMs);
    const now = performance.now();
    if (now - this.renewedAtMs > leaseMs / 2) this.inTouchSinceMs = now;
    this.renewedAtMs = now;
    this.others = alive.filter(([other]) => other !== id).map(([id, url]) => ({ id, url }));
  }

  /** Call it after the last `renew`. */
  async leave(): Promise<void> {
    await viaRedis(this.redis.del(`${PREFIX}alive:${this.id}`));
  }
}
