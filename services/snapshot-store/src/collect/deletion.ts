import { blobKey, digest, OffshootError, randomId, token } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import pLimit from 'p-limit';
import * as z from 'zod';
import type { Parts } from '../parts';
import { PREFIX, script } from '../redis-index';

/** A deletion that was cut short counts as under way for this long, for its requests to land. */
export const DELETION_MS = 15_000;
/** Its requests are sent only in this first part of that time. */
const SENDING_MS = 5000;
const PARALLEL_DELETES = 16;

/** A stored format. It tells a rebuild of a deletion that Redis has forgotten. */
export const deletionNotice = z.object({ version: z.literal(1), token, digests: z.array(digest) });
const noticeKey = (token: string) => `deleting/${token}.json`;

/**
 * The deleter listens here, on a connection of its own. The store cannot refuse the request of a
 * process that wakes from a stall, so its deletion never ends while that connection is open.
 */
const channelOf = (token: string) => `${PREFIX}deleter:${token}`;

const MARK = `
local function mark(token, digests, forMs)
  for _, digest in ipairs(digests) do
    call('HDEL', 'condemned', digest)
    call('HSET', 'deleting', digest, token)
  end
  call('HSET', 'deletion:' .. token, 'until', now + forMs, 'digests', table.concat(digests, ' '))
end
`;
/** Gaining a reference or a lease ends a condemnation, so one that stands has had neither since. */
const BEGIN = script(`${MARK}
local token, forMs, cutoffs = unpack(ARGV)
local begun = call('HGET', 'deletion:' .. token, 'digests')
if begun then return begun end
local doomed = {}
for digest, cutoff in pairs(cjson.decode(cutoffs)) do
  local since = tonumber(call('HGET', 'condemned', digest))
  if since and since <= cutoff then table.insert(doomed, digest) end
end
mark(token, doomed, forMs)
return table.concat(doomed, ' ')`);
const RESTORE = script(`${MARK}
local digests = {}
for digest in words(ARGV[3]) do table.insert(digests, digest) end
mark(ARGV[1], digests, ARGV[2])`);
const END = script(`
local token, when = unpack(ARGV)
local ends, digests = unpack(call('HMGET', 'deletion:' .. token, 'until', 'digests'))
if ends and when == 'if-due' and now < tonumber(ends) then return 0 end
for digest in words(digests) do
  if call('HGET', 'deleting', digest) == token then call('HDEL', 'deleting', digest) end
end
call('DEL', 'deletion:' .. token)
return 1`);

/**
 * Deletes each blob that has stood condemned since its cutoff, and returns those. From before the
 * first request until after the last answer, whoever retains one of them waits.
 */
export async function deleteBlobs(parts: Parts, cutoffs: Map<string, number>): Promise<string[]> {
  const { store, index, options } = parts;
  const token = randomId();
  const presence = await listen(parts.redis, channelOf(token));
  try {
    const notice = { version: 1, token, digests: [...cutoffs.keys()] };
    await store.put(noticeKey(token), Buffer.from(JSON.stringify(notice)));
    const sendingMs = SENDING_MS * options.timeoutScale;
    const [timeUp, sendUntil] = [AbortSignal.timeout(sendingMs), performance.now() + sendingMs];
    const begun = await index.run<string>(
      BEGIN,
      ...[token, DELETION_MS * options.timeoutScale, JSON.stringify(Object.fromEntries(cutoffs))],
    );
    const deleted: string[] = [];
    const failures: unknown[] = [];
    await pLimit(PARALLEL_DELETES).map(begun.split(' ').filter(Boolean), async (digest) => {
      // After a stall, the clock knows sooner than the timer. What is left waits for another round.
      if (failures.length > 0 || performance.now() > sendUntil - sendingMs / 2) return;
      await store.delete(blobKey(digest), timeUp).then(
        () => deleted.push(digest),
        (error: unknown) => failures.push(error),
      );
    });
    // A request that failed may still land, so then the deletion is left to run out.
    if (failures.length > 0) {
      throw new OffshootError('unavailable', 'the object store did not delete a blob', {
        cause: failures[0],
      });
    }
    await index.run(END, token, 'now');
    await store.delete(noticeKey(token));
    return deleted;
  } finally {
    presence.disconnect();
  }
}

/** Ends a deletion whose replica has gone and whose time has run out. True if it is over. */
export async function releaseIfOver({ redis, index }: Parts, token: string): Promise<boolean> {
  const [, listeners] = await viaRedis(redis.pubsub('NUMSUB', channelOf(token)));
  return listeners === 0 && (await index.run<number>(END, token, 'if-due')) === 1;
}

/** For a rebuild. */
export async function restoreDeletion(
  { index, options }: Parts,
  { token, digests }: z.infer<typeof deletionNotice>,
): Promise<void> {
  await index.run(RESTORE, token, DELETION_MS * options.timeoutScale, digests.join(' '));
}

/** Clears up after deletions that were cut short. */
export async function tidyDeletions(parts: Parts): Promise<void> {
  for (const key of await parts.store.list('deleting')) {
    const token = key.replace(/^deleting\/|\.json$/g, '');
    if (await releaseIfOver(parts, token)) await parts.store.delete(key);
  }
}

async function listen(redis: Redis, channel: string): Promise<Redis> {
  // The main connection logs an outage, and this one's commands fail in it.
  const listener = redis.duplicate().on('error', () => undefined);
  try {
    await viaRedis(listener.subscribe(channel));
    return listener;
  } catch (error) {
    listener.disconnect();
    throw error;
  }
}
