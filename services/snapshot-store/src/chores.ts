import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { script, type RedisIndex } from './redis-index';

const POLL_MS = 250;
const RETRY_MS = 1000;
/** After this long, the chore of a replica that has died or stalled goes to another. */
const TURN_MS = 10_000;
const PARALLEL = 32;

/** A chore's score is when it is due. The fraction in a taken one tells whose turn it is. */
const TAKE = script(`
local queue, limit, turnMs, fraction = unpack(ARGV)
local ids = call('ZRANGEBYSCORE', queue, 0, now, 'LIMIT', 0, limit)
local score = string.format('%d.%s', now + turnMs, fraction)
for _, id in ipairs(ids) do call('ZADD', queue, score, id) end
return {score, ids}`);

/** A chore that was asked for again meanwhile has another score, and stays. */
const FINISH = script(`
local queue, id, score, againMs = unpack(ARGV)
if tonumber(call('ZSCORE', queue, id)) ~= tonumber(score) then return end
if againMs == '' then call('ZREM', queue, id) else call('ZADD', queue, now + againMs, id) end`);

export type Queue = 'reviews' | 'erasures' | 'dropping';

/**
 * Works off a queue in Redis that the replicas share. `work` runs at least once after each time
 * that an id is added, and again after a failure or when it returns the time to wait.
 */
export function startChores(
  { index, log }: { index: RedisIndex; log: Logger },
  queue: Queue,
  work: (id: string) => Promise<{ againMs: number } | void>,
): Repeating {
  const running = new Set<Promise<void>>();
  let lastFailure: string | undefined;

  async function perform(id: string, score: string): Promise<void> {
    const outcome = await work(id).catch((err: unknown) => {
      if (String(err) !== lastFailure) log.warn({ err, queue, id }, 'a chore will be retried');
      lastFailure = String(err);
      return { againMs: RETRY_MS };
    });
    // Unfinished, it is due again when its turn has run out.
    await index.run(FINISH, queue, id, score, outcome?.againMs ?? '').catch(() => undefined);
  }

  const polling = repeat(`taking ${queue}`, POLL_MS, log, async () => {
    const room = PARALLEL - running.size;
    if (room === 0) return;
    const fraction = 100 + Math.floor(900 * Math.random());
    const [score, ids] = await index.run<[string, string[]]>(TAKE, queue, room, TURN_MS, fraction);
    for (const id of ids) {
      const chore = perform(id, score).finally(() => {
        running.delete(chore);
        if (ids.length === room) polling.soon();
      });
      running.add(chore);
    }
  });
  return polling;
}
