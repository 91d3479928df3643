import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import { randomId } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { repeat, untilAborted, untilAvailable, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { keys } from './keys';
import type { Scripts } from './scripts';

const TICK_MS = 500;

const TICK = `
redis.call('SET', input.key, 1, 'PX', input.presenceMs)
if not input.listening then return end
if listenedMs() == 0 then redis.call('HSET', '${keys.cluster}', 'listeningMs', now - 1) end
redis.call('HSET', '${keys.cluster}', 'tickMs', now)`;

/**
 * This process among the replicas. Whatever it holds is marked with its id, and is free for the
 * others once it stops showing signs of life, so a hold needs no renewal of its own.
 */
export class Replica {
  readonly id = randomId();
  private marks = 0;
  private ticks?: Repeating;

  constructor(private readonly scripts: Scripts) {}

  async start(bus: Bus, log: Logger): Promise<void> {
    const { presenceMs, outageMs } = this.scripts.limits;
    const tick = async () => {
      // Only a round trip shows that heartbeats could reach us: a cut link looks connected.
      const listening = await untilAborted(bus.nats.flush(), AbortSignal.timeout(outageMs)).then(
        () => true,
        () => false,
      );
      await this.scripts.run(TICK, { key: keys.replica(this.id), presenceMs, listening });
    };
    await untilAvailable(Infinity, tick);
    this.ticks = repeat('showing signs of life', TICK_MS, log, tick);
  }

  /** A new name for one thing that this replica holds. */
  mark(): string {
    return `${this.id} ${this.marks++}`;
  }

  owns(mark: string): boolean {
    return mark.startsWith(this.id);
  }

  /** Gives up a hold in the background. Others wait for that, so it outlasts any outage of Redis. */
  letGo(release: () => Promise<unknown>): void {
    void untilAvailable(Infinity, release);
  }

  async stop(): Promise<void> {
    const leave = async () => {
      await this.ticks?.stop();
      await viaRedis(this.scripts.redis.del(keys.replica(this.id)));
    };
    // The key expires anyway.
    await Promise.race([leave().catch(() => undefined), sleep(TICK_MS)]);
  }
}
