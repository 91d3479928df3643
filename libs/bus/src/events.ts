import { setTimeout as sleep } from 'node:timers/promises';
import {
  EVENT_STREAM,
  EVENT_SUBJECT_PREFIX,
  eventSubject,
  lifecycleEvent,
  type LifecycleEvent,
} from '@offshoot/contracts';
import { gauge, inSpan, SpanKind, type Logger } from '@offshoot/telemetry';
import {
  AckPolicy,
  ErrorCode,
  Events,
  headers,
  nanos,
  type ConsumerMessages,
  type JsMsg,
  type NatsConnection,
} from 'nats';
import type { Bus } from './bus';

const RETENTION_MS = 30 * 24 * 3600_000;
const RETRY_MS = 1000;
const ACK_WAIT_MS = 30_000;
const BATCH = 64;
const PULL_MS = 10_000;
const OPEN_MS = 60_000;
const SERVICE_UNAVAILABLE = 503;
const NO_PEERS = 10_005;
const STREAM_NOT_FOUND = 10_059;

type Link = Pick<Bus, 'nats' | 'streamReplicas'>;

const apiError = (error: unknown) =>
  (error as { api_error?: { code?: number; err_code?: number } }).api_error;

/** A cluster of servers may have no leader yet, or not all its members. */
const mayPass = (error: unknown) =>
  [ErrorCode.Timeout, ErrorCode.NoResponders].includes((error as { code: ErrorCode }).code) ||
  apiError(error)?.code === SERVICE_UNAVAILABLE ||
  apiError(error)?.err_code === NO_PEERS;

async function patiently<T>(attempt: () => Promise<T>): Promise<T> {
  for (const deadline = performance.now() + OPEN_MS; ; await sleep(RETRY_MS)) {
    try {
      return await attempt();
    } catch (cause) {
      if (mayPass(cause) && performance.now() < deadline) continue;
      throw new Error(`cannot open ${EVENT_STREAM}: ${(cause as Error).message}`, { cause });
    }
  }
}

async function ensureStream({ nats, streamReplicas: num_replicas }: Link): Promise<void> {
  const { streams } = await nats.jetstreamManager();
  try {
    const { config } = await streams.info(EVENT_STREAM);
    if (config.num_replicas < num_replicas) await streams.update(EVENT_STREAM, { num_replicas });
  } catch (error) {
    if (apiError(error)?.err_code !== STREAM_NOT_FOUND) throw error;
    const subjects = [`${EVENT_SUBJECT_PREFIX}>`];
    await streams.add({ name: EVENT_STREAM, subjects, max_age: nanos(RETENTION_MS), num_replicas });
  }
}

/**
 * Makes the stream of lifecycle events. One that exists only gets the copies that it lacks: an
 * operator may have tuned it.
 */
export const openEventStream = (link: Link): Promise<void> => patiently(() => ensureStream(link));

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
  /** When the oldest event that no replica has handled was published. Infinity if there is none. */
  handledUntilMs(): Promise<number>;
  /** Waits for the event in hand. The others stay in the stream. */
  stop(): Promise<void>;
}

/**
 * Gives every event to `handle` at least once, across restarts, in no promised order. One that
 * makes it throw comes again.
 */
export async function consumeEvents(
  link: Link,
  service: string,
  log: Logger,
  handle: (event: LifecycleEvent) => Promise<void>,
): Promise<EventConsumer> {
  const { nats } = link;

  async function subscribe(): Promise<ConsumerMessages> {
    await ensureStream(link);
    const { consumers } = await nats.jetstreamManager();
    await consumers.add(EVENT_STREAM, {
      durable_name: service,
      ack_policy: AckPolicy.Explicit,
      ack_wait: nanos(ACK_WAIT_MS),
    });
    const consumer = await nats.jetstream().consumers.get(EVENT_STREAM, service);
    const limits = { max_messages: BATCH, expires: PULL_MS };
    return consumer.consume({ ...limits, abort_on_missing_resource: true });
  }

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

  let isStopped = false;
  let messages: ConsumerMessages | undefined = await patiently(subscribe);
  gauge(
    'offshoot.events.pending',
    'Lifecycle events that the service has yet to handle',
    async () => {
      const consumer = await nats.jetstream().consumers.get(EVENT_STREAM, service);
      const { num_pending, num_ack_pending } = await consumer.info(true);
      return num_pending + num_ack_pending;
    },
  );
  // A server that comes back may have forgotten the pull, the consumer or the whole stream.
  void (async () => {
    for await (const { type } of nats.status()) if (type === Events.Reconnect) messages?.stop();
  })();
  const running = (async () => {
    while (!isStopped && !nats.isClosed()) {
      try {
        messages ??= await subscribe();
        if (isStopped) messages.stop();
        for await (const message of messages) await deliver(message);
      } catch (err) {
        log.warn({ err }, 'events are out of reach');
        await sleep(RETRY_MS);
      }
      messages = undefined;
    }
  })();
  return {
    async handledUntilMs() {
      const { consumers, streams } = await nats.jetstreamManager({ checkAPI: false });
      const { num_pending, num_ack_pending, ack_floor } = await consumers.info(
        EVENT_STREAM,
        service,
      );
      if (num_pending + num_ack_pending === 0) return Infinity;
      const { first_seq } = (await streams.info(EVENT_STREAM)).state;
      const seq = Math.max(first_seq, ack_floor.stream_seq + 1);
      return (await streams.getMessage(EVENT_STREAM, { seq })).time.getTime();
    },
    async stop() {
      isStopped = true;
      if (!messages) return;
      messages.stop();
      await Promise.race([running, sleep(ACK_WAIT_MS, undefined, { ref: false })]);
    },
  };
}
