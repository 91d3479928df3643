import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, type Reply } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import type { Msg, NatsConnection, Subscription } from 'nats';
import { publish } from './requester';

const STILL_WORKING_MS = 2000;

/** Makes any failure safe to send. One that is the platform's fault is logged with its cause. */
export function logFailure(log: Logger, what: string, thrown: unknown): OffshootError {
  const error = OffshootError.from(thrown);
  if (error.code === 'internal') log.error({ err: thrown, what }, 'request failed');
  else if (error.status >= 500 && error.cause) log.warn({ err: error, what }, 'request failed');
  return error;
}

/** Answers NATS requests in the reply envelope, and knows which are unanswered. */
export class Responder {
  private readonly subscriptions: Subscription[] = [];
  private readonly inFlight = new Set<Msg>();
  private readonly ticker: NodeJS.Timeout | undefined;

  /** `keepAlive` is for a `Requester`: any other client would take an empty message for the reply. */
  constructor(
    private readonly nats: NatsConnection,
    private readonly log: Logger,
    { keepAlive }: { keepAlive: boolean },
  ) {
    const tick = () => this.inFlight.forEach((message) => this.send(message, ''));
    if (keepAlive) this.ticker = setInterval(tick, STILL_WORKING_MS).unref();
  }

  /** Replicas that listen on one subject share its requests, unless `each` is to get them all. */
  listen(
    subject: string,
    handle: (message: Msg) => Promise<unknown>,
    { accepts, each = false }: { accepts: (replyTo: string) => boolean; each?: boolean },
  ): void {
    const callback = (error: Error | null, message: Msg) => {
      if (error) this.log.error({ err: error, subject }, 'subscription failed');
      else if (accepts(message.reply ?? '')) void this.answer(message, handle);
    };
    const queue = each ? undefined : 'offshoot';
    this.subscriptions.push(this.nats.subscribe(subject, { queue, callback }));
  }

  /** Takes no more requests, waits for those in flight, and tells any that remain to retry. */
  async drain(graceMs: number): Promise<void> {
    const deadline = performance.now() + graceMs;
    // This fails, or never ends, only when NATS is gone; and then nothing more can arrive.
    const drained = Promise.allSettled(this.subscriptions.splice(0).map((each) => each.drain()));
    await Promise.race([drained, sleep(graceMs, undefined, { ref: false })]);
    while (this.inFlight.size > 0 && performance.now() < deadline) await sleep(10);
    const error = new OffshootError('unavailable', 'the service is stopping').toBody();
    for (const message of this.inFlight) this.finish(message, { ok: false, error });
    clearInterval(this.ticker);
  }

  private async answer(message: Msg, handle: (message: Msg) => Promise<unknown>): Promise<void> {
    this.inFlight.add(message);
    try {
      this.finish(message, { ok: true, result: await handle(message) });
    } catch (thrown) {
      const error = logFailure(this.log, message.subject, thrown).toBody();
      this.finish(message, { ok: false, error });
    }
  }

  private finish(message: Msg, reply: Reply): void {
    if (!this.inFlight.delete(message)) return;
    const refusal = this.send(message, JSON.stringify(reply));
    if (refusal) this.send(message, JSON.stringify({ ok: false, error: refusal.toBody() }));
  }

  private send({ reply }: Msg, body: string): OffshootError | undefined {
    try {
      if (reply) publish(this.nats, reply, body);
      return undefined;
    } catch (error) {
      return OffshootError.from(error);
    }
  }
}
