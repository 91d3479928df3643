import { createHash } from 'node:crypto';
import { OffshootError, randomId } from '@offshoot/contracts';
import { Locks, viaRedis, type Redis } from '@offshoot/redis';
import { z } from 'zod';

const KEPT_SECONDS = 24 * 3600;
const MAX_KEY_LENGTH = 256;
/** How long a retry waits for a gateway that died with its first try. */
const TURN_MS = 4000;

/** A stored format. */
const claim = z.object({
  version: z.literal(1),
  fingerprint: z.string(),
  operationId: z.string(),
  result: z.unknown().optional(),
});

interface Keyed {
  project: string;
  key: string;
  fingerprint: string;
  /** Reduces a result to what a repeat is given. */
  toStore?: (result: unknown) => unknown;
}

type Run = (operationId: string) => Promise<unknown>;

const sha256 = (text: string) => createHash('sha256').update(text).digest('hex');

/** The same for the same request, in whatever order its fields were written. */
export function fingerprintOf(name: string, request: unknown): string {
  const sorted = (_key: string, value: unknown) =>
    value !== null && typeof value === 'object' && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value;
  return sha256(JSON.stringify([name, request], sorted));
}

/**
 * Runs a request once for each key. The key is bound to an operation id before any work starts,
 * and the owners derive what they make from that id. So even a retry that arrives while the first
 * try runs, or after a crash, finds the same sandbox or command. Twins take turns across
 * gateways, so the second finds the first one's result.
 */
export class Idempotency {
  private readonly running = new Map<string, Promise<unknown>>();
  private readonly turns: Locks;

  constructor(
    private readonly redis: Redis,
    timeoutScale = 1,
  ) {
    this.turns = new Locks(redis, '', TURN_MS * timeoutScale);
  }

  async once(keyed: Keyed, run: Run): Promise<unknown> {
    const { project, key, fingerprint } = keyed;
    if (key.length === 0 || key.length > MAX_KEY_LENGTH) {
      throw new OffshootError(
        'invalid_request',
        `an Idempotency-Key has 1 to ${MAX_KEY_LENGTH} characters`,
      );
    }
    const slot = `gateway:idempotency:${project}:${sha256(key)}`;
    // A twin of a request that is in flight here shares its answer.
    const twin = `${slot} ${fingerprint}`;
    const running =
      this.running.get(twin) ??
      this.claimAndRun(slot, twin, keyed, run).finally(() => this.running.delete(twin));
    this.running.set(twin, running);
    return running;
  }

  private claimAndRun(slot: string, twin: string, keyed: Keyed, run: Run): Promise<unknown> {
    const { fingerprint } = keyed;
    const fresh = JSON.stringify({ version: 1, fingerprint, operationId: randomId() });
    // Sent along with the request for the turn, so that Redis can sync both at once.
    const claimed = viaRedis(this.redis.set(slot, fresh, 'EX', KEPT_SECONDS, 'NX'));
    const answered = this.turns.run(twin, async () => {
      const [, stored] = await Promise.all([claimed, viaRedis(this.redis.get(slot))]);
      return this.runUnlessDone(slot, stored ?? fresh, keyed, run);
    });
    return Promise.all([claimed, answered]).then(([, result]) => result);
  }

  private async runUnlessDone(
    slot: string,
    stored: string,
    { fingerprint, toStore = (result) => result }: Keyed,
    run: Run,
  ): Promise<unknown> {
    const held = claim.parse(JSON.parse(stored));
    if (held.fingerprint !== fingerprint) {
      throw new OffshootError(
        'idempotency_conflict',
        'this Idempotency-Key was used for a different request',
      );
    }
    if (held.result !== undefined) return held.result;

    const result = await run(held.operationId);
    const completed = JSON.stringify({ ...held, result: toStore(result) });
    // Not awaited: the turn is given up after it on the same connection, and a retry that misses it
    // has the operation id.
    this.redis.set(slot, completed, 'EX', KEPT_SECONDS).catch(() => undefined);
    return result;
  }
}
