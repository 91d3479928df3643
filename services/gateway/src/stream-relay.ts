import type { IncomingMessage, Server } from 'node:http';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { logFailure, type Bus } from '@offshoot/bus';
import {
  imageCacheCalls,
  OffshootError,
  parseQuery,
  streamRoutes,
  TUNNEL_PROTOCOL,
} from '@offshoot/contracts';
import { declineUpgrade } from '@offshoot/http-relay';
import { refuseUpgrade, upgradeToTunnel } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Express, Response } from 'express';
import type { Clearance } from './access/clearance';
import type { Guard } from './access/guard';
import type { Leashes } from './access/leashes';
import { STREAM_RULES, type StreamName } from './access/rules';
import type { Router } from './router';
import { answerTo, refusal, unreachable, type Target, type Upstream } from './upstream';

export interface RelayParts {
  guard: Guard;
  clearance: Clearance;
  leashes: Leashes;
  bus: Bus;
  router: Router;
  upstream: Upstream;
  log: Logger;
}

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

/** Passes file bodies and tunnels between clients and services, holding no more than a buffer of each. */
export function relayStreams(app: Express, server: Server, parts: RelayParts): void {
  const { guard, clearance, leashes, upstream } = parts;

  async function locate(project: string, id: string | undefined) {
    if (id !== undefined) return (await parts.router.locateRunning(project, id)).nodeUrl;
    return (await parts.bus.call(imageCacheCalls.locate, {})).url;
  }

  /** Checks a request, and has `work` send its twin to where it is served. */
  async function relay(
    stream: StreamName,
    { headers, url = '' }: IncomingMessage,
    client: Duplex | Response,
    work: (target: Target) => Promise<void>,
  ) {
    const [route, rule] = [streamRoutes[stream], STREAM_RULES[stream]];
    const principal = await guard.admit(headers.authorization, rule.name, rule);
    const request = parseQuery(route.query, url) as { id?: string };
    const errand = { principal, name: rule.name, rule, request };
    const project = await clearance.projectOf(errand);
    await clearance.carryOut(errand, async () => {
      const origin = await locate(project, request.id);
      if (origin === null) throw unreachable();
      leashes.hold(principal.keyId, () => guard.stillAdmits(principal.keyId), client);
      await work({ url: `${origin}${route.path}${url.slice(url.indexOf('?'))}`, project, client });
    });
  }

  app.get(streamRoutes.download.path, (request, response) =>
    relay('download', request, response, async (target) =>
      passOn(await answerTo(upstream.request(target, 'GET').end()), response),
    ),
  );

  for (const stream of ['upload', 'uploadByDigest'] as const) {
    app.put(streamRoutes[stream].path, async (request, response) => {
      if (request.get('content-encoding')) {
        throw new OffshootError('unsupported', 'Content-Encoding: send the file as it is');
      }
      const length = request.get('content-length');
      // A service that closed after refusing would reset the connection, and lose its reason.
      const headers = {
        connection: 'keep-alive',
        ...(length !== undefined && { 'content-length': length }),
      };
      try {
        await relay(stream, request, response, async (target) =>
          passOn(await answerTo(request.pipe(upstream.request(target, 'PUT', headers))), response),
        );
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
    await relay('tunnel', request, client, async (target) =>
      upgradeToTunnel(client, early, await upstream.tunnel(target)),
    );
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
