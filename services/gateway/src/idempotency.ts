import { createHash } from 'node:crypto';
import { OffshootError, randomId } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { z } from 'zod';

const KEPT_SECONDS = 24 * 3600;
const MAX_KEY_LENGTH = 256;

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
 * try runs, or after a crash, finds the same sandbox or command.
 */
export class Idempotency {
  private readonly running = new Map<string, Promise<unknown>>();

  constructor(private readonly redis: Redis) {}

  async once(keyed: Keyed, run: (operationId: string) => Promise<unknown>): Promise<unknown> {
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
      this.claimAndRun(slot, keyed, run).finally(() => this.running.delete(twin));
    this.running.set(twin, running);
    return running;
  }

  private async claimAndRun(
    slot: string,
    { fingerprint, toStore = (result) => result }: Keyed,
    run: (operationId: string) => Promise<unknown>,
  ): Promise<unknown> {
    const fresh = JSON.stringify({ version: 1, fingerprint, operationId: randomId() });
    const [, stored] = await viaRedis(
      Promise.all([this.redis.set(slot, fresh, 'EX', KEPT_SECONDS, 'NX'), this.redis.get(slot)]),
    );
    const held = claim.parse(JSON.parse(stored ?? fresh));
    if (held.fingerprint !== fingerprint) {
      throw new OffshootError(
        'idempotency_conflict',
        'this Idempotency-Key was used for a different request',
      );
    }
    if (held.result !== undefined) return held.result;

    const result = await run(held.operationId);
    const completed = JSON.stringify({ ...held, result: toStore(result) });
    // Not awaited: a retry reads on the same connection, and without this it has the operation id.
    this.redis.set(slot, completed, 'EX', KEPT_SECONDS).catch(() => undefined);
    return result;
  }
}
