import { hasCode, type Client, type RequestOf } from '@offshoot/sdk';
import { Interrupted } from '../exit-codes';
import { note } from '../output';
import { onEndingSignals } from '../signals';
import { scaled } from '../time-scale';

/** How long the sandbox outlives a CLI that was killed. */
const LEASE_MS = 30_000;
const RENEWALS_PER_LEASE = 6;

/**
 * Runs `work` in a new sandbox, and deletes that whatever happens. The platform deletes it even if
 * this process is killed, since its timeout is short and only we extend it.
 */
export async function withThrowawaySandbox<T>(
  client: Client,
  request: RequestOf<'sandbox.create'>,
  work: (id: string) => Promise<T>,
): Promise<T> {
  const lease = { timeoutMs: scaled(LEASE_MS), onTimeout: 'delete' } as const;
  // A first signal lets the call in hand finish, so that its sandbox can be deleted at once.
  const impatience = new AbortController();
  const { signal } = impatience;
  let interrupted: Interrupted | undefined;
  let isWorking = false;
  const release = onEndingSignals((name) => {
    if (isWorking) return;
    if (interrupted) impatience.abort(interrupted);
    interrupted = new Interrupted(name);
  });
  try {
    const { id } = await client.call('sandbox.create', { ...request, ...lease }, { signal });
    const renew = () =>
      client.call('sandbox.timeout', { id, ...lease }).catch(() => {
        // The next one may get through. If none does, the work fails and says why.
      });
    const renewal = setInterval(() => void renew(), lease.timeoutMs / RENEWALS_PER_LEASE);
    try {
      if (interrupted) throw interrupted;
      isWorking = true;
      return await work(id);
    } finally {
      isWorking = false;
      clearInterval(renewal);
      await client.call('sandbox.delete', { id }, { signal }).catch((error: Error) => {
        // The command's work is not safe until its volumes are saved.
        if (request.volumes?.some(({ mode = 'write' }) => mode === 'write')) throw error;
        if (!hasCode(error, 'not_found')) note(`could not delete ${id}: ${error.message}`);
      });
    }
  } finally {
    release();
  }
}
