import { hasCode, randomId } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { UnusableError } from '@offshoot/service';
import { counter, inSpan } from '@offshoot/telemetry';
import { deletionNotice, restoreDeletion } from './collect/deletion';
import { Intake } from './intake';
import { decode } from './objects';
import type { Parts } from './parts';
import { INDEX_VERSION, PREFIX, RedisIndex, script } from './redis-index';

const rebuilds = counter('offshoot.store.rebuilds', 'Times that the index was built anew');

/** No blob is condemned in a new index, so none is deleted for a whole grace period. */
const OPEN = script(`
call('SET', 'version', '${INDEX_VERSION}')
call('SET', 'built-at', now)
call('SET', 'round-began', now)
call('DEL', 'condemned')
call('PEXPIRE', 'rebuild', 60000)`);

/** Fails if a newer release wrote the index. */
export async function isBuilt({ redis }: Parts): Promise<boolean> {
  const version = await viaRedis(redis.get(`${PREFIX}version`));
  if (version === null || version === INDEX_VERSION) return version !== null;
  throw new UnusableError(`the index in Redis has version ${version}, and not ${INDEX_VERSION}`);
}

/** Builds the index from the bucket, if Redis has none and no other replica is at it. */
export async function rebuildIfLost(parts: Parts): Promise<void> {
  if (await isBuilt(parts)) return;
  await parts.locks.tryRun('rebuild', async (lost) => {
    if (await isBuilt(parts)) return;
    // If Redis loses its data again, the token goes too, and this half of an index is never opened.
    const token = randomId();
    await viaRedis(parts.redis.set(`${PREFIX}rebuild`, token));
    const index = new RedisIndex(parts.redis, 0, token);
    await inSpan('rebuild index', async () => {
      await restoreDeletions({ ...parts, index });
      await new Intake({ ...parts, index }, { rebuild: true, signal: lost }).run();
      await index.run(OPEN);
    });
    rebuilds.add();
    parts.log.info('the index was built from the object store');
  });
}

async function restoreDeletions(parts: Parts): Promise<void> {
  for (const key of await parts.store.list('deleting')) {
    const body = await parts.store.get(key);
    try {
      if (body) await restoreDeletion(parts, decode(deletionNotice, key, body));
    } catch (err) {
      if (!hasCode(err, 'corrupt')) throw err;
      parts.log.error({ err, key }, 'a stored object cannot be read');
    }
  }
}
