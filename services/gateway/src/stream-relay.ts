import type { IncomingMessage, Server } from 'node:http';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { logFailure } from '@offshoot/bus';
import { OffshootError, streamRoutes, TUNNEL_PROTOCOL } from '@offshoot/contracts';
import { declineUpgrade } from '@offshoot/http-relay';
import { refuseUpgrade, upgradeToTunnel } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Express, Response } from 'express';
import type { Guard } from './access/guard';
import { STREAM_RULES, type StreamName } from './access/rules';
import { isForDesktop, relayDesktop } from './console/desktop';
import type { Transfers } from './transfers';

export interface RelayParts {
  guard: Guard;
  transfers: Transfers;
  log: Logger;
}

async function passOn(answer: IncomingMessage, response: Response): Promise<void> {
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
  const { guard, transfers } = parts;

  async function admit(
    stream: StreamName,
    { headers, url = '' }: IncomingMessage,
    client: Duplex | Response,
  ) {
    const principal = await guard.admit(headers.authorization, STREAM_RULES[stream].name);
    return { principal, query: url.replace(/^[^?]*/, ''), client };
  }

  app.get(streamRoutes.download.path, async (request, response) =>
    transfers.download(await admit('download', request, response), (answer) =>
      passOn(answer, response),
    ),
  );

  for (const stream of ['upload', 'uploadByDigest'] as const) {
    app.put(streamRoutes[stream].path, async (request, response) => {
      if (request.get('content-encoding')) {
        throw new OffshootError('unsupported', 'Content-Encoding: send the file as it is');
      }
      try {
        const transfer = await admit(stream, request, response);
        const length = request.get('content-length');
        await transfers.upload(stream, { ...transfer, body: request, length }, (answer) =>
          passOn(answer, response),
        );
      } finally {
        // After a refusal the rest of the body must still be read, or the client may never see why.
        request.resume();
      }
    });
  }

  async function tunnel(request: IncomingMessage, client: Duplex, early: Buffer): Promise<void> {
    const { path } = streamRoutes.tunnel;
    if (request.url?.split('?')[0] !== path) {
      throw new OffshootError('not_found', `only ${path} upgrades, to "${TUNNEL_PROTOCOL}"`);
    }
    await transfers.tunnel(await admit('tunnel', request, client), (guest) =>
      upgradeToTunnel(client, early, guest),
    );
  }
  server.on('upgrade', (request, client, early) => {
    const protocol = request.headers.upgrade?.toLowerCase();
    const isDesktop = protocol === 'websocket' && isForDesktop(request);
    if (protocol !== TUNNEL_PROTOCOL && !isDesktop) {
      return declineUpgrade(server, request, client, early);
    }
    client.on('error', () => client.destroy());
    const relayed = isDesktop
      ? relayDesktop(parts, request, client, early)
      : tunnel(request, client, early);
    relayed.catch((error: unknown) =>
      refuseUpgrade(client, logFailure(parts.log, 'tunnel', error)),
    );
  });
}
