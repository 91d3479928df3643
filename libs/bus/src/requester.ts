import { OffshootError } from '@offshoot/contracts';
import { createInbox, ErrorCode, type Msg, type MsgHdrs, type NatsConnection } from 'nats';

const NO_RESPONDERS = 503;

interface Pending {
  name: string;
  silence: NodeJS.Timeout;
  resolve(body: Uint8Array): void;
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
  private readonly inbox = createInbox();
  private readonly pending = new Map<string, Pending>();
  private sent = 0;

  constructor(
    private readonly nats: NatsConnection,
    private readonly silenceMs: number,
  ) {
    nats.subscribe(`${this.inbox}.*`, {
      callback: (error, message) => {
        if (!error) this.receive(message);
      },
    });
  }

  /** `name` says in an error who did not answer. */
  request(subject: string, name: string, body: string, headers: MsgHdrs): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const reply = `${this.inbox}.${this.sent++}`;
      publish(this.nats, subject, body, { reply, headers });
      const silence = setTimeout(() => this.fail(reply, 'stopped answering'), this.silenceMs);
      this.pending.set(reply, { name, silence, resolve, reject });
    });
  }

  private receive({ subject, data, headers }: Msg): void {
    if (headers?.code === NO_RESPONDERS) this.fail(subject, 'is not running');
    else if (data.length === 0) this.pending.get(subject)?.silence.refresh();
    else this.take(subject)?.resolve(data);
  }

  private fail(reply: string, what: string): void {
    const request = this.take(reply);
    request?.reject(new OffshootError('unavailable', `${request.name} ${what}`));
  }

  private take(reply: string): Pending | undefined {
    const request = this.pending.get(reply);
    clearTimeout(request?.silence);
    this.pending.delete(reply);
    return request;
  }
}
