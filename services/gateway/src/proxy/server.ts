import { once } from 'node:events';
import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import type { Duplex } from 'node:stream';
import { logFailure } from '@offshoot/bus';
import { PROXY_NAMES, streamRoutes, type OffshootError } from '@offshoot/contracts';
import { refuseUpgrade, sendFailure } from '@offshoot/service';
import { counter, type Logger } from '@offshoot/telemetry';
import type { Identity } from '@offshoot/tls';
import type { Leashes } from '../access/leashes';
import { declineUpgrade } from '../decline-upgrade';
import { unreachable, type Upstream } from '../upstream';
import { passRequest, passUpgrade, type Exchange } from './exchange';
import type { Pass, PortGate } from './gate';
import { parseVisit, type Visit } from './visit';

export interface ProxyParts {
  gate: PortGate;
  leashes: Leashes;
  upstream: Upstream;
  log: Logger;
  url: URL;
  listen: { host: string; port: number; tls: Identity | undefined };
}

const visits = counter('offshoot.proxy.requests', "Requests to guests' ports, by outcome");

/** Moves a link's token into a cookie, out of the page's reach and out of the address bar. */
function redirect(
  response: ServerResponse,
  { origin, path }: Visit,
  token: NonNullable<Pass['token']>,
) {
  const cookie = [
    ...[`${PROXY_NAMES.token}=${token.text}`, 'Path=/', 'HttpOnly', 'SameSite=Lax'],
    `Max-Age=${Math.ceil((token.expiresMs - Date.now()) / 1000)}`,
    ...(origin?.startsWith('https:') ? ['Secure'] : []),
  ];
  const location = `${origin}${path}`;
  response.writeHead(302, {
    location,
    'set-cookie': cookie.join('; '),
    'cache-control': 'no-store',
  });
  response.end();
}

/** Serves guests' ports on a listener of its own, so that no guest's page has the API's origin. */
export async function openProxy(parts: ProxyParts): Promise<Server> {
  const { gate, leashes, upstream, log, url, listen } = parts;

  async function connect(
    request: IncomingMessage,
    visit: Visit,
    pass: Pass,
    client: Duplex | ServerResponse,
  ): Promise<Exchange> {
    const nodeUrl = await pass.nodeUrl();
    if (nodeUrl === null) throw unreachable();
    const route = `${nodeUrl}${streamRoutes.tunnel.path}?id=${visit.id}&port=${visit.port}`;
    const guest = await upstream.tunnel({ url: route, project: pass.project, client });
    if (client.destroyed) guest.destroy();
    leashes.hold(pass.permission, () => pass.isValid(), client);
    return { request, visit, guest, protocol: url.protocol.slice(0, -1) };
  }

  async function serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const visit = parseVisit(request, url);
    const pass = await gate.admit(visit);
    if (visit.isLink && pass.token) return redirect(response, visit, pass.token);
    const exchange = await connect(request, visit, pass, response);
    response.once('close', () => exchange.guest.destroy());
    await passRequest(exchange, response);
  }

  async function upgrade(request: IncomingMessage, client: Duplex, early: Buffer): Promise<void> {
    const visit = parseVisit(request, url);
    const exchange = await connect(request, visit, await gate.admit(visit), client);
    // What the client sent last must still reach the guest.
    client.once('close', () => exchange.guest.end(() => exchange.guest.destroy()));
    await passUpgrade(exchange, client, early);
  }

  const outcomeOf = (work: Promise<void>, refuse: (error: OffshootError) => void) =>
    void work.then(
      () => visits.add(1, { outcome: 'ok' }),
      (thrown: unknown) => {
        const error = logFailure(log, 'proxy', thrown);
        visits.add(1, { outcome: error.code });
        refuse(error);
      },
    );

  const limits = { requestTimeout: 0, headersTimeout: 60_000, noDelay: true };
  const server = listen.tls
    ? createSecureServer({ ...limits, cert: listen.tls.cert, key: listen.tls.key })
    : createServer(limits);
  server.keepAliveTimeout = 65_000;
  server.on('request', (request: IncomingMessage, response: ServerResponse) =>
    outcomeOf(serve(request, response), (error) => sendFailure(response, error)),
  );
  server.on('upgrade', (request: IncomingMessage, client: Duplex, early: Buffer) => {
    // Any other protocol, such as h2c, could carry requests and cookies that we do not see.
    if (request.headers.upgrade?.toLowerCase() !== 'websocket') {
      return declineUpgrade(server, request, client, early);
    }
    client.on('error', () => client.destroy());
    outcomeOf(upgrade(request, client, early), (error) => refuseUpgrade(client, error));
  });
  await once(server.listen(listen.port, listen.host), 'listening');
  return server;
}
