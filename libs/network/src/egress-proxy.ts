import { once } from 'node:events';
import { createServer, type IncomingMessage } from 'node:http';
import { connect, type LookupFunction, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { connect as connectSecurely, createSecureContext, TLSSocket } from 'node:tls';
import { isDomain, matchesHost, OffshootError, plainHost } from '@offshoot/contracts';
import { endToEnd, serveRelay, type Exchange, type Header } from '@offshoot/http-relay';
import { joinSockets } from '@offshoot/service';
import { counter } from '@offshoot/telemetry';
import { Redactor } from './redactor';
import type { Ask } from './resolver';
import { serverNameOf } from './server-name';
import type { Credentials, Slot } from './slot';
import { addressesIn } from './upstream-dns';

const CONNECT_MS = 15_000;
const HEAD_MS = 60_000;
/** An answer that is compressed cannot be searched for the secret. */
const NOT_WITH_SECRETS = ['accept-encoding', 'sec-websocket-extensions'];

const outcomes = counter('offshoot.egress.requests', "Guests' proxied requests, by outcome");

/** A guest's connection that speaks HTTP. */
interface Caller {
  slot: Slot;
  /** The connection itself, under any TLS. */
  raw: Duplex;
  /** The name in its TLS hello. */
  secureHost?: string;
}

const forbidden = (message: string) => new OffshootError('permission_denied', message);

async function credentialsFor({ broker }: Slot, host: string): Promise<Credentials | null> {
  return broker && matchesHost(await broker.hosts(), host) ? broker.credentials(host) : null;
}

/**
 * Serves ports 80 and 443 of the names that resolve to it. It finds each host by its name alone, so
 * a guest cannot aim an allowed name, or a secret, at an address of its own choice.
 */
export class EgressProxy {
  private readonly callers = new WeakMap<Duplex, Caller>();
  /** It never listens, and is handed connections. A guest may keep one for as long as it likes. */
  private readonly http = createServer({ requestTimeout: 0, keepAliveTimeout: 0 });

  constructor(private readonly ask: Ask) {
    serveRelay(this.http, {
      open: (request) => this.open(request),
      explain(thrown) {
        const error = OffshootError.from(thrown);
        outcomes.add(1, { outcome: error.code });
        return error;
      },
    });
  }

  takePlain(slot: Slot, client: Socket): void {
    this.callers.set(client, { slot, raw: client });
    this.http.emit('connection', client);
  }

  /** Only TLS to a host that has a secret is opened. Any other passes as it is. */
  async takeSecure(slot: Slot, client: Socket): Promise<void> {
    const timer = setTimeout(() => client.destroy(), HEAD_MS);
    const host = plainHost((await serverNameOf(client).finally(() => clearTimeout(timer))) ?? '');
    const credentials = isDomain(host) && (await credentialsFor(slot, host));
    if (!credentials) {
      const server = await this.dial({ slot, raw: client }, host, 443);
      outcomes.add(1, { outcome: 'passed' });
      return joinSockets(client, server);
    }
    const secureContext = createSecureContext({ cert: credentials.cert, key: credentials.key });
    const secure = new TLSSocket(client, {
      isServer: true,
      secureContext,
      ALPNProtocols: ['http/1.1'],
    });
    this.callers.set(secure, { slot, raw: client, secureHost: host });
    secure.on('error', () => secure.destroy()).once('close', () => client.destroy());
    secure.once('secure', () => this.http.emit('connection', secure));
  }

  private async open(request: IncomingMessage): Promise<Exchange> {
    const caller = this.callers.get(request.socket);
    if (!caller) throw forbidden('the connection belongs to no sandbox');
    const { slot, secureHost } = caller;
    const { url: path = '', method } = request;
    const host = plainHost((request.headers.host ?? '').replace(secureHost ? /:443$/ : /:80$/, ''));
    if (!path.startsWith('/') || (secureHost ?? host) !== host) {
      throw new OffshootError(
        'invalid_request',
        'the request is for another host than its connection',
      );
    }
    const all = (isDomain(host) && (await credentialsFor(slot, host))) || { headers: [] };
    const added = all.headers.filter(({ httpsOnly }) => secureHost !== undefined || !httpsOnly);
    if (added.length > 0 && /^TRAC[EK]$/.test(method ?? ''))
      throw forbidden('TRACE would echo a secret');

    const server = await this.dial(caller, host, secureHost ? 443 : 80, secureHost !== undefined);
    outcomes.add(1, { outcome: added.length > 0 ? 'brokered' : 'passed' });
    const replaced = added.flatMap(({ name }) => [name.toLowerCase(), ...NOT_WITH_SECRETS]);
    const headers: Header[] = [['Host', host], ...endToEnd(request, ['host', ...replaced])];
    const exchange = { request, server, serverName: host, path, headers };
    if (added.length === 0) return { ...exchange, headersOfAnswer: endToEnd };

    headers.push(
      ['Accept-Encoding', 'identity'],
      ...added.map((of): Header => [of.name, of.value]),
    );
    const redactor = new Redactor(added.flatMap(({ secrets }) => secrets));
    return {
      ...exchange,
      headersOfAnswer: (answer) =>
        endToEnd(answer).map(([name, value]) => [redactor.text(name), redactor.text(value)]),
      filter: () => redactor.stream(),
    };
  }

  /** Connects to one of the host's addresses that the policy allows. `secure` checks its certificate. */
  private async dial({ slot, raw }: Caller, host: string, port: number, secure = false) {
    const refusal = forbidden(
      `the sandbox's network policy does not allow ${JSON.stringify(host)}`,
    );
    const mayAsk =
      slot.reach.policy.mode === 'internet' ||
      slot.reach.listsName(host) ||
      matchesHost((await slot.broker?.hosts()) ?? [], host);
    if (!isDomain(host) || !mayAsk) throw refusal;
    const unreachable = (why: string, cause?: unknown) =>
      new OffshootError('connection_refused', `${host} cannot be reached (${why})`, { cause });
    const found = await this.ask({ name: host, type: 'A' }).then(addressesIn, () => []);
    if (found.length === 0) throw unreachable('it has no address');
    const allowed = found.filter((address) => slot.reach.allows(address, host));
    if (allowed.length === 0 || raw.destroyed) throw refusal;
    // A change of policy from here on finds the connection.
    slot.connections.set(raw, (reach) => allowed.every((address) => reach.allows(address, host)));

    const lookup: LookupFunction = (_name, _options, give) =>
      give(
        null,
        allowed.map((address) => ({ address, family: 4 })),
      );
    const options = { host, port, lookup, autoSelectFamily: true, noDelay: true };
    const server = secure ? connectSecurely({ ...options, servername: host }) : connect(options);
    server.on('error', () => server.destroy());
    try {
      await once(server, secure ? 'secureConnect' : 'connect', {
        signal: AbortSignal.timeout(CONNECT_MS),
      });
      return server;
    } catch (cause) {
      server.destroy();
      throw unreachable((cause as NodeJS.ErrnoException).code ?? 'no answer', cause);
    }
  }
}
