import {
  request as httpRequest,
  type ClientRequest,
  type IncomingMessage,
  type Server,
} from 'node:http';
import { request as httpsRequest } from 'node:https';
import type { Duplex } from 'node:stream';
import { json } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { logFailure, type Bus } from '@offshoot/bus';
import {
  imageCacheCalls,
  OffshootError,
  openReply,
  parseQuery,
  PROJECT_HEADER,
  streamRoutes,
  TUNNEL_PROTOCOL,
} from '@offshoot/contracts';
import { refuseUpgrade, upgradeToTunnel } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Express, Response } from 'express';
import { z } from 'zod';
import type { Authenticate } from './auth';
import { declineUpgrade } from './decline-upgrade';
import type { Router } from './router';

export interface RelayParts {
  authenticate: Authenticate;
  bus: Bus;
  router: Router;
  clusterToken: string;
  log: Logger;
}

type Route = (typeof streamRoutes)[keyof typeof streamRoutes];

const unreachable = (cause?: unknown) =>
  new OffshootError('unavailable', 'the service behind the gateway broke off the transfer', {
    cause,
  });

/** Throws the error that a service answered with. */
async function refusal(answer: IncomingMessage): Promise<never> {
  const body = await json(answer).catch((cause: unknown) => Promise.reject(unreachable(cause)));
  return openReply(body, z.never());
}

/** Passes file bodies and tunnels between clients and services, holding no more than a buffer of each. */
export function relayStreams(app: Express, server: Server, parts: RelayParts): void {
  async function locate(project: string, query: z.output<Route['query']>) {
    if ('id' in query) return (await parts.router.locateRunning(project, query.id)).nodeUrl;
    return (await parts.bus.call(imageCacheCalls.locate, {})).url;
  }

  /** Checks a request, and opens its twin where it is served. It ends when `client` does. */
  async function open(
    request: IncomingMessage,
    route: Route,
    client: Duplex | Response,
    headers = {},
  ) {
    const project = parts.authenticate(request.headers.authorization);
    const url = request.url ?? '';
    const origin = await locate(project, parseQuery(route.query, url));
    if (origin === null || client.destroyed) throw unreachable();
    const send = origin.startsWith('https:') ? httpsRequest : httpRequest;
    const upstream = send(`${origin}${route.path}${url.slice(url.indexOf('?'))}`, {
      method: request.method === 'PUT' ? 'PUT' : 'GET',
      agent: false,
      headers: {
        ...headers,
        authorization: `Bearer ${parts.clusterToken}`,
        [PROJECT_HEADER]: project,
      },
    });
    client.once('close', () => upstream.destroy());
    return upstream;
  }

  const answerTo = (upstream: ClientRequest) =>
    new Promise<IncomingMessage>((resolve, reject) => {
      upstream.on('error', (cause) => reject(unreachable(cause))).once('response', resolve);
    });

  async function passOn(answer: IncomingMessage, response: Response): Promise<void> {
    if (answer.statusCode !== 200) return refusal(answer);
    response.writeHead(200, {
      'content-type': answer.headers['content-type'],
      // The bytes are a guest's, and a browser must not run them as a page of this origin.
      'x-content-type-options': 'nosniff',
    });
    // Either side may hang up. The broken connection is all that the other can be told.
    await pipeline(answer, response).catch(() => undefined);
  }

  app.get(streamRoutes.download.path, async (request, response) => {
    const upstream = await open(request, streamRoutes.download, response);
    await passOn(await answerTo(upstream.end()), response);
  });

  for (const route of [streamRoutes.upload, streamRoutes.uploadByDigest]) {
    app.put(route.path, async (request, response) => {
      if (request.get('content-encoding')) {
        throw new OffshootError('unsupported', 'Content-Encoding: send the file as it is');
      }
      const length = request.get('content-length');
      // A service that closed after refusing would reset the connection, and lose its reason.
      const upstream = await open(request, route, response, {
        connection: 'keep-alive',
        ...(length !== undefined && { 'content-length': length }),
      });
      try {
        await passOn(await answerTo(request.pipe(upstream)), response);
      } finally {
        // After a refusal the rest of the body must still be read, or the client may never see why.
        request.unpipe().resume();
      }
    });
  }

  async function tunnel(request: IncomingMessage, client: Duplex, early: Buffer): Promise<void> {
    const { path } = streamRoutes.tunnel;
    if (request.url?.split('?')[0] !== path) {
      throw new OffshootError('not_found', `only ${path} upgrades, to "${TUNNEL_PROTOCOL}"`);
    }
    const headers = { connection: 'upgrade', upgrade: TUNNEL_PROTOCOL };
    const upstream = await open(request, streamRoutes.tunnel, client, headers);
    upstream.once('upgrade', (_answer, node, first) => {
      if (first.length > 0) node.unshift(first);
      upgradeToTunnel(client, early, node);
    });
    await refusal(await answerTo(upstream.end()));
  }
  server.on('upgrade', (request, client, early) => {
    if (request.headers.upgrade?.toLowerCase() !== TUNNEL_PROTOCOL) {
      return declineUpgrade(server, request, client, early);
    }
    client.on('error', () => client.destroy());
    tunnel(request, client, early).catch((error: unknown) =>
      refuseUpgrade(client, logFailure(parts.log, 'tunnel', error)),
    );
  });
}
