import { digest as digestSchema } from '@offshoot/contracts';
import { counter } from '@offshoot/telemetry';
import { inBatches } from '../batches';
import type { Parts } from '../parts';
import { script } from '../redis-index';
import { deleteBlobs } from './deletion';
import { fingerprint, type Holdings } from './holdings';

const BATCH = 1000;
/** Those who retain a blob wait for the whole of its deletion. */
const DELETED_AT_ONCE = 200;

const collectedBytes = counter('offshoot.store.collected.bytes', 'Bytes of blobs deleted');

/** For each digest: since when it has stood condemned, or 0. The second list is of held ones. */
const JUDGE = script(`
for digest in words(ARGV[2]) do call('HDEL', 'condemned', digest) end
local verdicts = {}
for digest in words(ARGV[1]) do
  local since = 0
  if call('HEXISTS', 'refs', digest) == 0 and tonumber(call('ZSCORE', 'leases', digest) or 0) < now then
    call('HSETNX', 'condemned', digest, now)
    since = tonumber(call('HGET', 'condemned', digest))
  end
  table.insert(verdicts, since)
end
return verdicts`);

const END_LEASES = script(`
local ended = math.min(call('ZCOUNT', 'leases', 0, now - 1), ${BATCH})
if ended > 0 then call('ZREMRANGEBYRANK', 'leases', 0, ended - 1) end
return ended`);

const none = () => ({ count: 0, bytes: 0 });

/**
 * Condemns the blobs that nothing needs and, if it `mayDelete`, deletes those that have stood
 * condemned for the grace period. It holds one page of the bucket's listing at a time.
 */
export async function sweep(
  parts: Parts,
  holdings: Holdings,
  mayDelete: boolean,
  lost: AbortSignal,
) {
  const { store, index, options } = parts;
  const { held, silent, atMs } = holdings;
  const totals = { blobs: none(), condemned: none(), deleted: none() };
  const add = (total: keyof typeof totals, bytes: number) => {
    totals[total].count++;
    totals[total].bytes += bytes;
  };
  /** Every node that could hold the blob has disowned it since, a whole grace period later. */
  const cutoffOf = (storedAtMs: number) =>
    silent.reduce(
      (earliest, node) =>
        storedAtMs > node.downSinceMs ? earliest : Math.min(earliest, node.answeredAtMs),
      atMs,
    ) - options.graceMs;

  while ((await index.run<number>(END_LEASES)) === BATCH) lost.throwIfAborted();
  for await (const objects of inBatches(store.scan('blobs/sha256'), BATCH)) {
    lost.throwIfAborted();
    const blobs = objects
      .map((object) => ({ ...object, digest: object.key.replace('blobs/sha256/', 'sha256:') }))
      .filter(({ digest }) => digestSchema.safeParse(digest).success);
    const digests = (some: typeof blobs) => some.map(({ digest }) => digest).join(' ');
    const unheld = blobs.filter(({ digest }) => !held.has(fingerprint(digest)));
    const spared = blobs.filter(({ digest }) => held.has(fingerprint(digest)));
    const verdicts = await index.run<number[]>(JUDGE, digests(unheld), digests(spared));

    const due = unheld.flatMap(({ digest, modifiedAt }, at): [string, number][] => {
      const [since, cutoff] = [verdicts[at], cutoffOf(modifiedAt.getTime())];
      return mayDelete && since && since <= cutoff ? [[digest, cutoff]] : [];
    });
    const deleted = new Set<string>();
    while (due.length > 0) {
      const some = new Map(due.splice(0, DELETED_AT_ONCE));
      for (const digest of await deleteBlobs(parts, some)) deleted.add(digest);
    }

    for (const { sizeBytes } of spared) add('blobs', sizeBytes);
    unheld.forEach(({ digest, sizeBytes }, at) => {
      add(deleted.has(digest) ? 'deleted' : 'blobs', sizeBytes);
      if (deleted.has(digest)) collectedBytes.add(sizeBytes);
      else if (verdicts[at]) add('condemned', sizeBytes);
    });
  }
  return totals;
}
