import { randomUUID } from 'node:crypto';
import { OffshootError } from '@offshoot/contracts';
import { ErrorCode, type Msg, type MsgHdrs, type NatsConnection } from 'nats';

const NO_RESPONDERS = 503;

interface Pending {
  subject: string;
  timer: NodeJS.Timeout;
  receive(message: Msg): void;
  reject(error: Error): void;
}

/** Publishes a message, and turns a refusal into a typed error. */
export function publish(
  nats: NatsConnection,
  subject: string,
  body: string,
  options?: { reply?: string; headers?: MsgHdrs },
): void {
  try {
    nats.publish(subject, Buffer.from(body), options);
  } catch (cause) {
    throw (cause as { code?: unknown }).code === ErrorCode.MaxPayloadExceeded
      ? new OffshootError('too_large', 'the message does not fit in 1 MiB', { cause })
      : new OffshootError('unavailable', 'the connection to NATS is closed', { cause });
  }
}

/**
 * Sends requests that may take any time. The other side sends an empty message now and then
 * while it works, so a request fails on silence and needs no guess at how long its work takes.
 */
export class Requester {
  /** While false, a request fails at once: the client would hold it, and might send it late. */
  connected = true;
  private readonly inbox: string;
  private readonly pending = new Map<string, Pending>();

  constructor(
    private readonly nats: NatsConnection,
    inboxPrefix: string,
    private readonly silenceMs: number,
  ) {
    this.inbox = `${inboxPrefix}.${randomUUID()}`;
    nats.subscribe(`${this.inbox}.*`, {
      callback: (error, message) => {
        if (!error) this.pending.get(message.subject)?.receive(message);
      },
    });
  }

  /** `name` says in an error who did not answer. */
  request(subject: string, name: string, body: string, headers: MsgHdrs): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const reply = this.send(subject, body, headers);
      const fail = (what: string) => {
        this.forget(reply);
        reject(new OffshootError('unavailable', `${name} ${what}`));
      };
      const timer = setTimeout(() => fail('stopped answering'), this.silenceMs);
      const receive = ({ data, headers }: Msg) => {
        if (headers?.code === NO_RESPONDERS) return fail('is not running');
        if (data.length === 0) return void timer.refresh();
        this.forget(reply);
        resolve(data);
      };
      this.pending.set(reply, { subject, timer, receive, reject });
    });
  }

  /** Gives each answer to `take`, until that returns true or the time is up. */
  gather(subject: string, body: string, waitMs: number, take: (body: Uint8Array) => boolean) {
    return new Promise<void>((resolve, reject) => {
      const reply = this.send(subject, body);
      const end = () => {
        this.forget(reply);
        resolve();
      };
      const receive = ({ data, headers }: Msg) => {
        if (headers?.code === NO_RESPONDERS || (data.length > 0 && take(data))) end();
      };
      this.pending.set(reply, { subject, timer: setTimeout(end, waitMs), receive, reject });
    });
  }

  /** Fails the requests that NATS would not pass on to `subject`. */
  refuse(subject: string, error: Error): void {
    for (const [reply, request] of this.pending) {
      if (request.subject !== subject) continue;
      this.forget(reply);
      request.reject(error);
    }
  }

  /** Each reply subject is random, so that a node cannot answer a call that went to another. */
  private send(subject: string, body: string, headers?: MsgHdrs): string {
    if (!this.connected) throw new OffshootError('unavailable', 'NATS is out of reach');
    const reply = `${this.inbox}.${randomUUID()}`;
    publish(this.nats, subject, body, { reply, headers });
    return reply;
  }

  private forget(reply: string): void {
    clearTimeout(this.pending.get(reply)?.timer);
    this.pending.delete(reply);
  }
}
