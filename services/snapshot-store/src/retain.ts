import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';
import { DELETION_MS, releaseIfOver } from './collect/deletion';
import type { Parts } from './parts';
import { script } from './redis-index';

const POLL_MS = 50;

/** Returns the deletions under way that include any of the digests. */
const RETAIN = script(`
local deletions, seen = {}, {}
for digest in words(ARGV[2]) do
  call('ZADD', 'leases', 'GT', now + ARGV[1], digest)
  call('HDEL', 'condemned', digest)
  local token = call('HGET', 'deleting', digest)
  if token and not seen[token] then
    seen[token] = true
    table.insert(deletions, token)
  end
end
return deletions`);

/** When this returns, no deletion of these blobs is under way, and none begins during the lease. */
export async function retain(parts: Parts, digests: string[], forMs = 0): Promise<void> {
  const { graceMs, timeoutScale } = parts.options;
  const deadline = performance.now() + 2 * DELETION_MS * timeoutScale;
  for (;;) {
    const leaseMs = Math.max(forMs, graceMs);
    const deletions = await parts.index.run<string[]>(RETAIN, leaseMs, digests.join(' '));
    if (deletions.length === 0) return;
    if (performance.now() > deadline) {
      throw new OffshootError(
        'unavailable',
        'a blob is being deleted by a replica that is stalled',
      );
    }
    await sleep(POLL_MS);
    for (const token of deletions) await releaseIfOver(parts, token);
  }
}
