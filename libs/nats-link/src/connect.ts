import { isTlsRefusal } from '@offshoot/tls';
import { ErrorCode, type NatsConnection } from 'nats';
import { NatsConnectionImpl, setTransportFactory } from 'nats/lib/nats-base-client/internal_mod.js';
import { Transport, type TransportOptions } from './transport';

/** A silent server is given up after 8 to 10 s. */
const PING_MS = 2000;
const MAX_PINGS_OUT = 4;
const DIAL_MS = 10_000;
const REDIAL_MS = 200;

export interface LinkOptions {
  /** Servers, joined by commas. If one is `tls://`, none is spoken to in plain text. */
  url: string;
  user?: string;
  password?: string;
  /** The PEM certificates to trust, in place of Node's own and `NODE_EXTRA_CA_CERTS`. */
  ca?: string;
  name?: string;
  inboxPrefix?: string;
  timeoutScale: number;
  /** Whether to wait for a server that is not there at first. */
  wait: boolean;
  /** Hears why each attempt to connect failed. */
  onDialError?(error: Error): void;
}

/** The server is there, but will not do. */
export class NatsRefusal extends Error {
  constructor(
    readonly kind: 'credentials' | 'tls',
    message: string,
    cause: Error,
  ) {
    super(message, { cause });
  }
}

function explain(error: Error): Error {
  const { code } = error as { code?: unknown };
  if (code === ErrorCode.AuthorizationViolation) {
    return new NatsRefusal('credentials', 'NATS refused the user or password', error);
  }
  if (code === ErrorCode.ServerOptionNotAvailable) {
    return new NatsRefusal('tls', 'the URL says tls://, but NATS offers no TLS', error);
  }
  if (!isTlsRefusal(error)) return error;
  return new NatsRefusal('tls', `the certificate of NATS is refused: ${error.message}`, error);
}

/** Connects, or throws a `NatsRefusal`. From then on it reconnects for ever. */
export async function connectNats(link: LinkOptions): Promise<NatsConnection> {
  const servers = link.url.split(',').map((server) => server.trim());
  const isSecure = servers.some((server) => /^tls:/i.test(server)) || link.ca !== undefined;
  let refusal: Error | undefined;
  let isFirst = true;
  const options: TransportOptions = {
    servers,
    user: link.user,
    pass: link.password,
    name: link.name,
    inboxPrefix: link.inboxPrefix,
    // The client would ignore the scheme, and send its password to a server that offers no TLS.
    tls: isSecure ? { ca: link.ca } : undefined,
    // The system's resolver knows /etc/hosts and search domains.
    resolve: false,
    timeout: DIAL_MS * link.timeoutScale,
    pingInterval: PING_MS * link.timeoutScale,
    maxPingOut: MAX_PINGS_OUT,
    waitOnFirstConnect: link.wait,
    maxReconnectAttempts: -1,
    onDialError(thrown) {
      const error = explain(thrown);
      if (isFirst && error instanceof NatsRefusal) refusal = error;
      else link.onDialError?.(error);
    },
    // It runs before each attempt, and is the only way out of the wait for a first connection.
    reconnectDelayHandler() {
      if (refusal && link.wait) throw refusal;
      return REDIAL_MS * (1 + Math.random() / 2);
    },
  };
  setTransportFactory({ factory: () => new Transport() });
  try {
    const nats = await NatsConnectionImpl.connect(options);
    isFirst = false;
    return nats;
  } catch (error) {
    throw refusal ?? error;
  }
}
