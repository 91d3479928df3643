import { ServerResponse, type IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import { connect as connectSecurely } from 'node:tls';
import { logFailure } from '@offshoot/bus';
import { hasCode, PROXY_NAMES, streamRoutes } from '@offshoot/contracts';
import type { Exchange, Relay } from '@offshoot/http-relay';
import { counter, type Logger } from '@offshoot/telemetry';
import type { Leashes } from '../access/leashes';
import { sendPortFailure } from '../e2b/failures';
import { unreachable, type Upstream } from '../upstream';
import type { Found, Pass, PortGate } from './gate';
import { headersForClient, headersForGuest } from './headers';
import { parseVisit, type Visit } from './visit';

export interface VisitParts {
  gate: PortGate;
  leashes: Leashes;
  upstream: Upstream;
  log: Logger;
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

/** The tunnel leads to this guest and no other, so its certificate has nothing to prove. */
function secured(socket: Duplex): Duplex {
  const secure = connectSecurely({ socket, rejectUnauthorized: false });
  return secure.on('error', () => secure.destroy()).once('close', () => socket.destroy());
}

/** Passes requests to guests' ports, for a listener that clients reach at `url`. */
export function visitsAt(url: URL, { gate, leashes, upstream, log }: VisitParts): Relay {
  async function connect(
    request: IncomingMessage,
    client: Duplex | ServerResponse,
    visit: Visit,
    found: Found,
  ): Promise<Exchange | undefined> {
    const pass = await gate.admit(visit, found);
    if (visit.isLink && pass.token && client instanceof ServerResponse) {
      return void redirect(client, visit, pass.token);
    }
    const { id, port, path } = visit;
    const dig = (nodeUrl: string | null) => {
      if (nodeUrl === null) throw unreachable();
      const route = `${nodeUrl}${streamRoutes.tunnel.path}?id=${id}&port=${port}`;
      return upstream.tunnel({ url: route, project: pass.project, client });
    };
    const tunnel = await dig(await pass.nodeUrl()).catch(async (error: unknown) => {
      // It may have been parked since it was looked up.
      if (!hasCode(error, 'unavailable')) throw error;
      return dig(await pass.nodeUrl(true));
    });
    leashes.hold(pass.permission, () => pass.isValid(), client);
    visits.add(1, { outcome: 'passed' });
    const { tlsPorts, host } = pass.ingress;
    const server = tlsPorts.includes(port) ? secured(tunnel) : tunnel;
    const from = {
      address: request.socket.remoteAddress ?? '',
      protocol: url.protocol.slice(0, -1),
    };
    const headers = headersForGuest(request, visit, from, host?.replaceAll('{port}', `${port}`));
    return {
      request,
      server,
      serverName: `port ${port} of sandbox ${id}`,
      path,
      headers,
      headersOfAnswer: headersForClient,
      keepsReason: true,
    };
  }

  function explain(thrown: unknown) {
    const error = logFailure(log, 'proxy', thrown);
    visits.add(1, { outcome: error.code });
    return error;
  }

  async function open(request: IncomingMessage, client: Duplex | ServerResponse) {
    const visit = parseVisit(request, url);
    const found = await gate.find(visit.id);
    const ofE2b = found?.sandbox.ingress.errors === 'e2b';
    try {
      return await connect(request, client, visit, found);
    } catch (thrown) {
      if (!(ofE2b || visit.byE2bHeaders) || !(client instanceof ServerResponse)) throw thrown;
      const isGone = ofE2b && found.sandbox.state === 'deleted';
      return void sendPortFailure(client, explain(thrown), visit, isGone);
    }
  }

  return { open, explain };
}
