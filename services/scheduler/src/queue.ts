import { setMaxListeners } from 'node:events';
import { OffshootError } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { delay } from '@offshoot/service';
import { keys } from './keys';
import { NoRoom } from './placement';
import type { Replica } from './replica';
import type { Scripts } from './scripts';

/** Those at the front look for room most often. */
const FRONT_POLL_MS = 100;
const POLL_MS_PER_PLACE = 25;
const LONGEST_POLL_MS = 2000;

const JOIN = `
redis.call('ZADD', '${keys.queue}', 'NX', input.arrivedMs, input.ticket)
return aheadOf(input.ticket)`;

export interface Ticket {
  id: string;
  /** How long the start has waited for room so far. */
  queuedMs: number;
}

/** The starts that wait for room, in one order for all replicas. */
export class Queue {
  /** How many wait in this replica. */
  waiting = 0;
  private readonly closing = new AbortController();

  constructor(
    private readonly scripts: Scripts,
    private readonly replica: Replica,
  ) {
    setMaxListeners(0, this.closing.signal);
  }

  /** Repeats `attempt` while it finds no room, for `queueMs` or until `giveUp` says so. */
  async run<T>(
    queueMs: number,
    attempt: (ticket: Ticket) => Promise<T>,
    giveUp = () => false,
  ): Promise<T> {
    const ticket = { id: this.replica.mark(), queuedMs: 0 };
    const arrivedMs = Date.now();
    const remove = () => viaRedis(this.scripts.redis.zrem(keys.queue, ticket.id));
    let joined = false;
    let firstRefusalMs: number | undefined;
    try {
      for (;;) {
        const outcome = await attempt(ticket).catch((error: unknown) => {
          if (error instanceof NoRoom) return error;
          throw error;
        });
        if (!(outcome instanceof NoRoom)) return outcome;
        if (firstRefusalMs === undefined) this.waiting++;
        firstRefusalMs ??= performance.now();
        const leftMs = firstRefusalMs + queueMs - performance.now();
        if (leftMs <= 0 || giveUp()) {
          const waited = queueMs === 0 ? '' : `, after a wait of ${queueMs / 1000} s`;
          throw new OffshootError(outcome.code, outcome.message + waited);
        }
        let ahead = 0;
        if (outcome.inLine) {
          joined = true;
          ahead = await this.scripts.run<number>(JOIN, { ticket: ticket.id, arrivedMs });
        } else if (joined) {
          await remove();
        }
        const pollMs = FRONT_POLL_MS + ahead * POLL_MS_PER_PLACE;
        await delay(Math.min(pollMs, LONGEST_POLL_MS, leftMs), this.closing.signal);
        ticket.queuedMs = Math.round(performance.now() - firstRefusalMs);
      }
    } finally {
      if (firstRefusalMs !== undefined) this.waiting--;
      if (joined) this.replica.letGo(remove);
    }
  }

  /** Sends those that wait away, to try again on another replica. */
  close(): void {
    this.closing.abort(new OffshootError('unavailable', 'the scheduler is stopping'));
  }
}
