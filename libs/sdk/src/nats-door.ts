import { Readable } from 'node:stream';
import { OffshootError, subjectOf, type OperationName } from '@offshoot/contracts';
import { connectNats, NatsRefusal } from '@offshoot/nats-link';
import {
  createInbox,
  ErrorCode,
  Events,
  headers as natsHeaders,
  type NatsConnection,
  type NatsError,
} from 'nats';
import { BrokenConnection } from './retry';
import type { Headers, Transport } from './transport';

const NO_RESPONDERS_STATUS = 503;
/** A client may be farther from NATS than a service is. It gives a silent server up in 30 s. */
const PATIENCE = 3;
const FIRST_RESEND_MS = 5000;
const MAX_RESEND_MS = 300_000;
const MAX_UNREAD_MESSAGES = 10_000;

export interface NatsSettings {
  url: string;
  user?: string;
  password?: string;
  inbox?: string;
  ca?: string;
  /** Whether a request that has no reply yet may be sent again. */
  resend: boolean;
}

function translate(cause: NatsError | NatsRefusal): OffshootError {
  if (cause instanceof NatsRefusal) {
    const code = cause.kind === 'tls' ? 'unavailable' : 'unauthenticated';
    return new OffshootError(code, cause.message, { cause, retryable: false });
  }
  return cause.code === (ErrorCode.PermissionsViolation as string)
    ? new OffshootError('permission_denied', `NATS says ${cause.message}`, { cause })
    : new OffshootError('unavailable', `cannot reach NATS (${cause.message})`, { cause });
}

/** The gateway's NATS side. */
export class NatsDoor implements Transport {
  /** How to fail each call in flight and each subscription, and its subject. */
  private readonly waiting = new Map<(error: OffshootError) => void, string>();
  private connected = true;

  private constructor(
    private readonly nats: NatsConnection,
    private readonly settings: NatsSettings,
  ) {
    void this.watchConnection();
  }

  static async connect(settings: NatsSettings): Promise<NatsDoor> {
    const nats = await connectNats({ ...settings, timeoutScale: PATIENCE, wait: false }).catch(
      (error: NatsError) => Promise.reject(translate(error)),
    );
    return new NatsDoor(nats, settings);
  }

  /**
   * NATS does not say when the gateway dies with a request in hand. So a request is sent again at
   * growing intervals: its idempotency key makes each copy wait for the first one's result.
   */
  async send(name: OperationName, body: Buffer, headers: Headers, signal: AbortSignal) {
    this.requireConnection();
    let release = () => {};
    const reply = createInbox(this.settings.inbox);
    const options = { reply, headers: natsHeaders() };
    for (const [key, value] of Object.entries(headers)) options.headers.set(key, value);

    return new Promise<Buffer>((resolve, reject) => {
      let copies = 0;
      const subscription = this.nats.subscribe(reply, {
        callback: (error, message) => {
          if (error) return reject(translate(error));
          if (message.headers?.code !== NO_RESPONDERS_STATUS) {
            return resolve(Buffer.from(message.data));
          }
          const cause = copies > 1 ? new BrokenConnection('the gateway went away') : undefined;
          reject(new OffshootError('unavailable', 'no gateway is listening on NATS', { cause }));
        },
      });
      const abort = () => reject(signal.reason as Error);
      let timer: NodeJS.Timeout | undefined;
      const publish = () => {
        if (this.nats.isClosed()) return;
        this.nats.publish(subjectOf(name), body, options);
        const waitMs = Math.min(FIRST_RESEND_MS * 2 ** copies++, MAX_RESEND_MS);
        if (this.settings.resend) timer = setTimeout(publish, waitMs);
      };
      signal.addEventListener('abort', abort);
      this.waiting.set(reject, subjectOf(name));
      release = () => {
        clearTimeout(timer);
        signal.removeEventListener('abort', abort);
        this.waiting.delete(reject);
        subscription.unsubscribe();
      };
      publish();
    }).finally(() => release());
  }

  async subscribe(subject: string): Promise<Readable> {
    this.requireConnection();
    // The reader gets the error when it next reads, which may be long after.
    const messages = new Readable({ objectMode: true, read() {} }).on('error', () => undefined);
    const fail = (error: OffshootError) => void messages.destroy(error);
    const subscription = this.nats.subscribe(subject, {
      callback: (error, message) => {
        if (error) fail(translate(error));
        else if (messages.readableLength < MAX_UNREAD_MESSAGES)
          messages.push(Buffer.from(message.data));
        else
          fail(
            new OffshootError('limit_exceeded', `${MAX_UNREAD_MESSAGES} events were left unread`),
          );
      },
    });
    this.waiting.set(fail, subject);
    messages.once('close', () => {
      this.waiting.delete(fail);
      subscription.unsubscribe();
    });
    // The server answers in order, so by then it has taken the subscription or refused it.
    await this.nats.flush().catch((error: NatsError) => fail(translate(error)));
    if (messages.errored) throw messages.errored;
    return messages;
  }

  close(): Promise<void> {
    return this.nats.close();
  }

  private requireConnection(): void {
    if (this.connected && !this.nats.isClosed()) return;
    throw new OffshootError('unavailable', 'the connection to NATS is down');
  }

  /** A reply that is sent while we are away is lost, so a disconnection fails the calls. */
  private async watchConnection(): Promise<void> {
    const failAll = () => {
      const cause = new BrokenConnection('NATS disconnected');
      const error = new OffshootError('unavailable', 'the connection to NATS broke', { cause });
      for (const reject of this.waiting.keys()) reject(error);
    };
    void this.nats.closed().then(failAll);
    for await (const { type, permissionContext: refused } of this.nats.status()) {
      if (refused?.operation === 'publish') {
        const message = `NATS does not let this user publish to ${refused.subject}`;
        for (const [reject, subject] of this.waiting) {
          if (subject === refused.subject) reject(new OffshootError('permission_denied', message));
        }
      }
      if (type === Events.Reconnect) this.connected = true;
      if (type !== Events.Disconnect) continue;
      this.connected = false;
      failAll();
    }
  }
}
