import { openEventStream, publishEvent, type Bus } from '@offshoot/bus';
import { lifecycleEvent } from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import { repeat } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import * as z from 'zod';
import { keys } from './keys';

const BATCH = 100;
const RETRY_MS = 1000;
/** The reply to the request that made an event goes ahead of all that the event sets off. */
const NUDGE_MS = 5;

const outboxEntry = z.object({ event: lifecycleEvent, traceparent: z.string().optional() });
export type OutboxEntry = z.infer<typeof outboxEntry>;

interface Outbox {
  /** Says that there is a new event. */
  nudge(): void;
  stop(): Promise<void>;
}

/**
 * Moves events from Redis, where each was written together with its record, to JetStream. An event
 * leaves Redis only once JetStream has it, so a crash can repeat one but never lose one.
 */
export async function startOutbox(redis: Redis, bus: Bus, log: Logger): Promise<Outbox> {
  await openEventStream(bus);
  const publishing = repeat('publishing events', RETRY_MS, log, async () => {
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
  let timer: NodeJS.Timeout | undefined;
  const publish = () => {
    timer = undefined;
    publishing.soon();
  };
  return {
    nudge: () => void (timer ??= setTimeout(publish, NUDGE_MS)),
    stop: () => publishing.stop(),
  };
}
