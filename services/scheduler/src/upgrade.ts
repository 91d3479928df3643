import { heartbeat } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { UnusableError } from '@offshoot/service';
import * as z from 'zod';
import type { Heartbeats } from './heartbeats';
import { APPLY, reindex } from './indexes';
import { formerKeys, keys } from './keys';
import { parseRecord } from './records';
import type { Scripts } from './scripts';

const VERSION = 2;

const formerNode = z.object({ version: z.literal(1), heartbeat });

const REINDEX = `${APPLY}
if redis.call('HGET', input.key, 'record') ~= ARGV[2] then return end
apply(input.commands)`;

/** Brings version 1 of the indexes up to date. It is safe to repeat, and to run twice at once. */
export async function upgrade(scripts: Scripts, heartbeats: Heartbeats): Promise<void> {
  const { redis } = scripts;
  const found = Number(await viaRedis(redis.hget(keys.cluster, 'version')));
  if (found > VERSION) {
    throw new UnusableError(
      `Redis has the scheduler's format ${found}, which needs a later release`,
    );
  }
  const nodes = await viaRedis(redis.hgetall(formerKeys.nodes));
  const nodeIds = Object.keys(nodes);
  if (nodeIds.length > 0) {
    // Each gets a whole lease to be heard in, and no guest until it is.
    const beats = Object.values(nodes).map((json) => formerNode.parse(JSON.parse(json)).heartbeat);
    await Promise.all(
      beats.map((beat) => heartbeats.hear({ ...beat, status: { ...beat.status, state: 'down' } })),
    );
    let cursor = '0';
    do {
      const page = await viaRedis(redis.scan(cursor, 'MATCH', keys.sandbox('*'), 'COUNT', 500));
      await Promise.all(
        page[1].map(async (key) => {
          const json = await viaRedis(redis.hget(key, 'record'));
          if (json)
            await scripts.run(REINDEX, { key, commands: reindex(null, parseRecord(json)) }, json);
        }),
      );
      [cursor] = page;
    } while (cursor !== '0');
    for (const id of await viaRedis(redis.hkeys(keys.forks))) {
      await viaRedis(redis.zadd(keys.agenda, 0, `fork ${id}`));
    }
    await viaRedis(
      redis.del(formerKeys.nodes, ...formerKeys.others, ...nodeIds.map(formerKeys.onNode)),
    );
  }
  await viaRedis(redis.hset(keys.cluster, 'version', VERSION));
}
