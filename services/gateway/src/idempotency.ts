import { hash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, randomId } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { InFlight } from '@offshoot/service';
import * as z from 'zod';

const KEPT_MS = 24 * 3600_000;
const MAX_KEY_LENGTH = 256;
/** How long a retry waits for a gateway that died with its first try. */
const TURN_MS = 4000;
const RENEWALS_PER_TURN = 4;
const POLL_MS = 50;

/**
 * Sets the time to live of a claim that still reads ARGV[1], and has at most ARGV[2] left, to ARGV[3].
 * Whoever set it to the full time within the last turn is at work. So the claim is its own lock, and
 * a first try costs one round trip and one synced write.
 */
const TOUCH = `
if redis.call('GET', KEYS[1]) ~= ARGV[1] or redis.call('PTTL', KEYS[1]) > tonumber(ARGV[2]) then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[3])`;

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

/**
 * Runs a request once for each key. The key is bound to an operation id before any work starts,
 * and the owners derive what they make from that id. So even a retry that arrives while the first
 * try runs, or after a crash, finds the same sandbox or command. Twins take turns across
 * gateways, so the second finds the first one's result.
 */
export class Idempotency {
  private readonly running = new InFlight<unknown>();
  private readonly turnMs: number;

  constructor(
    private readonly redis: Redis,
    timeoutScale = 1,
  ) {
    this.turnMs = Math.ceil(Math.min(TURN_MS * timeoutScale, KEPT_MS / 2));
  }

  async once(keyed: Keyed, run: Run): Promise<unknown> {
    const { project, key, fingerprint } = keyed;
    if (key.length === 0 || key.length > MAX_KEY_LENGTH) {
      throw new OffshootError(
        'invalid_request',
        `an Idempotency-Key has 1 to ${MAX_KEY_LENGTH} characters`,
      );
    }
    const slot = `gateway:idempotency:${project}:${hash('sha256', key)}`;
    // A twin of a request that is in flight here shares its answer.
    return this.running.share(`${slot} ${fingerprint}`, () => this.claimAndRun(slot, keyed, run));
  }

  private async claimAndRun(slot: string, keyed: Keyed, run: Run): Promise<unknown> {
    const { fingerprint, toStore = (result) => result } = keyed;
    const { stored, held } = await this.untilOursOrDone(slot, fingerprint);
    if (held.result !== undefined) return held.result;

    // Should a touch fail, a twin waits a turn longer, or runs too, under the same operation id.
    const touch = (toMs: number) =>
      void this.touch(slot, stored, KEPT_MS, toMs).catch(() => undefined);
    const renewals = setInterval(touch, this.turnMs / RENEWALS_PER_TURN, KEPT_MS);
    try {
      const result = await run(held.operationId);
      const completed = JSON.stringify({ ...held, result: toStore(result) });
      // Not awaited: a twin waits for it, and without it still has the operation id.
      this.redis.set(slot, completed, 'PX', KEPT_MS).catch(() => undefined);
      return result;
    } catch (error) {
      touch(KEPT_MS - this.turnMs);
      throw error;
    } finally {
      clearInterval(renewals);
    }
  }

  /** Waits for as long as a live gateway works on the same request. */
  private async untilOursOrDone(slot: string, fingerprint: string) {
    const { redis } = this;
    const fresh = JSON.stringify({ version: 1, fingerprint, operationId: randomId() });
    for (; ; await sleep(POLL_MS)) {
      const [, found] = await viaRedis(
        Promise.all([redis.set(slot, fresh, 'PX', KEPT_MS, 'NX'), redis.get(slot)]),
      );
      const stored = found ?? fresh;
      const held = claim.parse(JSON.parse(stored));
      if (held.fingerprint !== fingerprint) {
        throw new OffshootError(
          'idempotency_conflict',
          'this Idempotency-Key was used for a different request',
        );
      }
      const isSettled = stored === fresh || held.result !== undefined;
      if (isSettled || (await this.touch(slot, stored, KEPT_MS - this.turnMs, KEPT_MS)))
        return { stored, held };
    }
  }

  private async touch(
    slot: string,
    stored: string,
    atMostMs: number,
    toMs: number,
  ): Promise<boolean> {
    return (await viaRedis(this.redis.eval(TOUCH, 1, slot, stored, atMostMs, toMs))) === 1;
  }
}
