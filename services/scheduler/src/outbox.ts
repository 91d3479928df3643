import { openEventStream, publishEvent, type Bus } from '@offshoot/bus';
import { lifecycleEvent } from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { z } from 'zod';
import { keys } from './keys';

const BATCH = 100;
const RETRY_MS = 1000;

const outboxEntry = z.object({ event: lifecycleEvent, traceparent: z.string().optional() });
export type OutboxEntry = z.infer<typeof outboxEntry>;

/**
 * Moves events from Redis, where each was written together with its record, to JetStream. An event
 * leaves Redis only once JetStream has it, so a crash can repeat one but never lose one.
 */
export async function startOutbox(redis: Redis, bus: Bus, log: Logger): Promise<Repeating> {
  await openEventStream(bus);
  return repeat('publishing events', RETRY_MS, log, async () => {
    for (;;) {
      const batch = await redis.lrange(keys.outbox, 0, BATCH - 1);
      if (batch.length === 0) return;
      const removal = redis.multi();
      for (const json of batch) {
        const { event, traceparent } = outboxEntry.parse(JSON.parse(json));
        await publishEvent(bus.nats, event, traceparent);
        removal.lrem(keys.outbox, 1, json);
      }
      await removal.exec();
    }
  });
}
