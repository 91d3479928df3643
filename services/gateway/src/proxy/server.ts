import { once } from 'node:events';
import { createServer, ServerResponse, type IncomingMessage, type Server } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import type { Duplex } from 'node:stream';
import { logFailure } from '@offshoot/bus';
import { PROXY_NAMES, streamRoutes } from '@offshoot/contracts';
import { serveRelay } from '@offshoot/http-relay';
import { counter, type Logger } from '@offshoot/telemetry';
import type { Identity } from '@offshoot/tls';
import type { Leashes } from '../access/leashes';
import { unreachable, type Upstream } from '../upstream';
import type { Pass, PortGate } from './gate';
import { headersForClient, headersForGuest } from './headers';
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

  async function open(request: IncomingMessage, client: Duplex | ServerResponse) {
    const visit = parseVisit(request, url);
    const pass = await gate.admit(visit);
    if (visit.isLink && pass.token && client instanceof ServerResponse) {
      return void redirect(client, visit, pass.token);
    }
    const { id, port, path } = visit;
    const nodeUrl = await pass.nodeUrl();
    if (nodeUrl === null) throw unreachable();
    const route = `${nodeUrl}${streamRoutes.tunnel.path}?id=${id}&port=${port}`;
    const server = await upstream.tunnel({ url: route, project: pass.project, client });
    leashes.hold(pass.permission, () => pass.isValid(), client);
    visits.add(1, { outcome: 'passed' });
    const from = {
      address: request.socket.remoteAddress ?? '',
      protocol: url.protocol.slice(0, -1),
    };
    return {
      ...{ request, server, serverName: `port ${port} of sandbox ${id}`, path },
      ...{ headers: headersForGuest(request, visit, from), headersOfAnswer: headersForClient },
    };
  }

  function explain(thrown: unknown) {
    const error = logFailure(log, 'proxy', thrown);
    visits.add(1, { outcome: error.code });
    return error;
  }

  const limits = { requestTimeout: 0, headersTimeout: 60_000, noDelay: true };
  const server = listen.tls
    ? createSecureServer({ ...limits, cert: listen.tls.cert, key: listen.tls.key })
    : createServer(limits);
  server.keepAliveTimeout = 65_000;
  serveRelay(server, { open, explain });
  await once(server.listen(listen.port, listen.host), 'listening');
  return server;
}
