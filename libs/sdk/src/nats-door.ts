import { OffshootError, subjectOf, type OperationName } from '@offshoot/contracts';
import {
  connect,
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
const FIRST_RESEND_MS = 5000;
const MAX_RESEND_MS = 300_000;

export interface NatsSettings {
  url: string;
  user?: string;
  password?: string;
  inbox?: string;
  /** Whether a request that has no reply yet may be sent again. */
  resend: boolean;
}

function translate(cause: NatsError): OffshootError {
  const known = {
    [ErrorCode.AuthorizationViolation]: ['unauthenticated', 'NATS refused the user or password'],
    [ErrorCode.PermissionsViolation]: ['permission_denied', `NATS says ${cause.message}`],
  } as const;
  const [code, message] = Object.hasOwn(known, cause.code)
    ? known[cause.code as keyof typeof known]
    : (['unavailable', `cannot reach NATS (${cause.message})`] as const);
  return new OffshootError(code, message, { cause });
}

/** The gateway's NATS side. */
export class NatsDoor implements Transport {
  private readonly waiting = new Set<(error: OffshootError) => void>();
  private connected = true;

  private constructor(
    private readonly nats: NatsConnection,
    private readonly settings: NatsSettings,
  ) {
    void this.watchConnection();
  }

  static async connect(settings: NatsSettings): Promise<NatsDoor> {
    const nats = await connect({
      servers: settings.url,
      user: settings.user,
      pass: settings.password,
      maxReconnectAttempts: -1,
      reconnectTimeWait: 200,
    }).catch((error: NatsError) => Promise.reject(translate(error)));
    return new NatsDoor(nats, settings);
  }

  /**
   * NATS does not say when the gateway dies with a request in hand. So a request is sent again at
   * growing intervals: its idempotency key makes each copy wait for the first one's result.
   */
  async send(name: OperationName, body: Buffer, headers: Headers, signal: AbortSignal) {
    if (!this.connected || this.nats.isClosed()) {
      throw new OffshootError('unavailable', 'the connection to NATS is down');
    }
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
      this.waiting.add(reject);
      release = () => {
        clearTimeout(timer);
        signal.removeEventListener('abort', abort);
        this.waiting.delete(reject);
        subscription.unsubscribe();
      };
      publish();
    }).finally(() => release());
  }

  close(): Promise<void> {
    return this.nats.close();
  }

  /** A reply that is sent while we are away is lost, so a disconnection fails the calls. */
  private async watchConnection(): Promise<void> {
    const failAll = () => {
      const cause = new BrokenConnection('NATS disconnected');
      const error = new OffshootError('unavailable', 'the connection to NATS broke', { cause });
      for (const reject of this.waiting) reject(error);
    };
    void this.nats.closed().then(failAll);
    for await (const { type } of this.nats.status()) {
      if (type === Events.Reconnect) this.connected = true;
      if (type !== Events.Disconnect) continue;
      this.connected = false;
      failAll();
    }
  }
}
