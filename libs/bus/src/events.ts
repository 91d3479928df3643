import { setTimeout as sleep } from 'node:timers/promises';
import {
  EVENT_STREAM,
  EVENT_SUBJECT_PREFIX,
  eventSubject,
  lifecycleEvent,
  type LifecycleEvent,
} from '@offshoot/contracts';
import { inSpan, SpanKind, type Logger } from '@offshoot/telemetry';
import { AckPolicy, headers, nanos, type JsMsg, type NatsConnection } from 'nats';

const RETENTION_MS = 30 * 24 * 3600_000;
const RETRY_MS = 1000;
const ACK_WAIT_MS = 30_000;
const BATCH = 64;
const STREAM_NOT_FOUND = 10_059;

/** Makes the stream of lifecycle events, unless it exists: an operator may have tuned it. */
export async function openEventStream(nats: NatsConnection): Promise<void> {
  const { streams } = await nats.jetstreamManager();
  try {
    await streams.info(EVENT_STREAM);
  } catch (error) {
    const code = (error as { api_error?: { err_code?: number } }).api_error?.err_code;
    if (code !== STREAM_NOT_FOUND) throw error;
    const subjects = [`${EVENT_SUBJECT_PREFIX}>`];
    await streams.add({ name: EVENT_STREAM, subjects, max_age: nanos(RETENTION_MS) });
  }
}

/** Resolves once JetStream has stored the event. It drops a repeat within two minutes. */
export async function publishEvent(
  nats: NatsConnection,
  event: LifecycleEvent,
  traceparent: string | undefined,
): Promise<void> {
  const carried = headers();
  if (traceparent) carried.set('traceparent', traceparent);
  await nats.jetstream().publish(eventSubject(event), JSON.stringify(event), {
    msgID: `${event.sandbox.id}.${event.sandbox.sequence}`,
    headers: carried,
  });
}

export interface EventConsumer {
  /** Waits for the event in hand. The others stay in the stream. */
  stop(): Promise<void>;
}

/**
 * Gives every event to `handle` at least once, across restarts, in no promised order. One that
 * makes it throw comes again.
 */
export async function consumeEvents(
  nats: NatsConnection,
  service: string,
  log: Logger,
  handle: (event: LifecycleEvent) => Promise<void>,
): Promise<EventConsumer> {
  await openEventStream(nats);
  const { consumers } = await nats.jetstreamManager();
  await consumers.add(EVENT_STREAM, {
    durable_name: service,
    ack_policy: AckPolicy.Explicit,
    ack_wait: nanos(ACK_WAIT_MS),
  });
  const consumer = await nats.jetstream().consumers.get(EVENT_STREAM, service);
  const messages = await consumer.consume({ max_messages: BATCH });

  async function deliver(message: JsMsg): Promise<void> {
    try {
      const event = lifecycleEvent.parse(message.json());
      const parent = message.headers?.get('traceparent') ?? '';
      await inSpan(`${service}.on-${event.type}`, () => handle(event), {
        parent,
        kind: SpanKind.CONSUMER,
      });
      message.ack();
    } catch (err) {
      log.warn({ err, subject: message.subject }, 'an event will be tried again');
      message.nak(RETRY_MS);
    }
  }

  const running = (async () => {
    for await (const message of messages) await deliver(message);
  })();
  return {
    async stop() {
      messages.stop();
      await Promise.race([running, sleep(ACK_WAIT_MS, undefined, { ref: false })]);
    },
  };
}
