import type { IncomingMessage, Server } from 'node:http';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { logFailure } from '@offshoot/bus';
import {
  isAbsence,
  OffshootError,
  parseQuery,
  PROJECT_HEADER,
  streamRoutes,
} from '@offshoot/contracts';
import { openTunnel, readFileStream, type GuestClient } from '@offshoot/guest-client';
import {
  bearerCheck,
  refuseUpgrade,
  requireClusterToken,
  upgradeToTunnel,
} from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import type { Machine } from '../machine/machine';
import type { GuestAccess } from './access';
import { upload } from './upload';

export interface StreamRouteParts {
  app: Express;
  server: Server;
  access: GuestAccess;
  clusterToken: string;
  log: Logger;
}

/** Serves the gateway the bytes of guests' files and ports. */
export function serveStreams({ app, server, access, clusterToken, log }: StreamRouteParts): void {
  async function inGuest(
    request: IncomingMessage,
    id: string,
    work: (guest: GuestClient, machine: Machine) => Promise<void>,
  ) {
    if (isAbsence(await access(String(request.headers[PROJECT_HEADER]), id, work))) {
      throw new OffshootError('unavailable', `sandbox ${id} stopped during the transfer`);
    }
  }

  const guard = requireClusterToken(clusterToken);
  app.get(streamRoutes.download.path, guard, async (request, response) => {
    const { id, ...file } = parseQuery(streamRoutes.download.query, request.url);
    await inGuest(request, id, async (guest) => {
      // Whatever is wrong with the file must be known before the status line is sent.
      await guest.call('file.read', { ...file, offset: file.offset ?? 0, length: 1 });
      response.writeHead(200, { 'content-type': 'application/octet-stream' }).flushHeaders();
      await pipeline(readFileStream(guest, file), response);
    });
  });

  app.put(streamRoutes.upload.path, guard, async (request, response) => {
    const { id, ...file } = parseQuery(streamRoutes.upload.query, request.url);
    try {
      await inGuest(request, id, async (guest) => {
        const body = request.iterator({ destroyOnReturn: false });
        response.json({ ok: true, result: await upload(guest, file, body) });
      });
    } finally {
      // Closing with bytes unread would reset the connection, and lose the reason for a refusal.
      request.resume();
    }
  });

  const allows = bearerCheck(clusterToken);
  async function tunnel(request: IncomingMessage, socket: Duplex, early: Buffer): Promise<void> {
    if (!allows(request.headers.authorization)) {
      throw new OffshootError('unauthenticated', 'the cluster token is wrong');
    }
    const { id, port } = parseQuery(streamRoutes.tunnel.query, request.url ?? '');
    await inGuest(request, id, async (guest, { attendance }) => {
      const connection = await openTunnel(guest, port);
      // A pause would break it.
      connection.once('close', attendance.begin());
      upgradeToTunnel(socket, early, connection);
    });
  }
  server.on('upgrade', (request, socket, early) => {
    socket.on('error', () => socket.destroy());
    tunnel(request, socket, early).catch((error: unknown) =>
      refuseUpgrade(socket, logFailure(log, 'tunnel', error)),
    );
  });
}
