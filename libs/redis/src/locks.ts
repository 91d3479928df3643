import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, randomId } from '@offshoot/contracts';
import { KeyedQueue, untilAborted } from '@offshoot/service';
import { viaRedis, type Redis } from './redis';

const FIRST_POLL_MS = 5;
const LONGEST_POLL_MS = 200;

/** The client resends after a reconnect, so finding our own token is a success. */
const TAKE = `
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1`;
const RENEW = `
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])`;
const RELEASE = `
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('DEL', KEYS[1])`;

/** `lost` aborts when another replica may have taken the lock. */
type Work<T> = (lost: AbortSignal) => Promise<T> | T;

/**
 * Lets the replicas of a service take turns. A holder that is silent for `leaseMs` loses its turn,
 * perhaps without knowing yet, so a write that must never be stale needs its own condition too.
 */
export class Locks {
  private readonly local = new KeyedQueue();

  constructor(
    private readonly redis: Redis,
    private readonly prefix: string,
    private readonly leaseMs: number,
  ) {}

  /** An abort ends the wait for the turn. Work that has begun is waited for. */
  run<T>(name: string, work: Work<T>, signal?: AbortSignal): Promise<T> {
    let hasBegun = false;
    const result = this.local.run(name, async () => {
      const token = randomId();
      for (let waitMs = FIRST_POLL_MS; ; waitMs = Math.min(2 * waitMs, LONGEST_POLL_MS)) {
        signal?.throwIfAborted();
        if (await this.script(TAKE, name, token)) break;
        await sleep(waitMs);
      }
      return this.holding(name, token, (lost) => {
        signal?.throwIfAborted();
        hasBegun = true;
        return work(lost);
      });
    });
    if (!signal) return result;
    return untilAborted(result, signal).catch((error: unknown) => {
      if (hasBegun) return result;
      throw error;
    });
  }

  /** Gives undefined at once if somebody has the turn. */
  async tryRun<T>(name: string, work: Work<T>): Promise<T | undefined> {
    if (this.local.busy(name)) return undefined;
    return this.local.run(name, async () => {
      const token = randomId();
      return (await this.script(TAKE, name, token)) ? this.holding(name, token, work) : undefined;
    });
  }

  private async holding<T>(name: string, token: string, work: Work<T>): Promise<T> {
    const lost = new AbortController();
    const lose = () => lost.abort(new OffshootError('unavailable', `the lock ${name} was lost`));
    const expiry = setTimeout(lose, this.leaseMs);
    // A renewal that fails is followed by another, and by `expiry` in the end.
    const renew = () =>
      this.script(RENEW, name, token).then(
        (held) => (held ? expiry.refresh() : lose()),
        () => undefined,
      );
    const renewals = setInterval(() => void renew(), this.leaseMs / 4);
    try {
      return await work(lost.signal);
    } finally {
      clearInterval(renewals);
      clearTimeout(expiry);
      // Not awaited: our next command follows it on the same connection, and a lock expires.
      this.script(RELEASE, name, token).catch(() => undefined);
    }
  }

  private async script(source: string, name: string, token: string): Promise<boolean> {
    const key = `${this.prefix}${name}`;
    return (await viaRedis(this.redis.eval(source, 1, key, token, this.leaseMs))) === 1;
  }
}
