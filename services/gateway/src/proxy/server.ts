import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import { serveRelay, type Relay } from '@offshoot/http-relay';
import type { Identity } from '@offshoot/tls';

/** Serves guests' ports on a listener of its own, so that no guest's page has the API's origin. */
export async function openProxy(
  visits: Relay,
  { host, port, tls }: { host: string; port: number; tls: Identity | undefined },
): Promise<Server> {
  const limits = { requestTimeout: 0, headersTimeout: 60_000, noDelay: true };
  const server = tls
    ? createSecureServer({ ...limits, cert: tls.cert, key: tls.key })
    : createServer(limits);
  server.keepAliveTimeout = 65_000;
  serveRelay(server, visits);
  await once(server.listen(port, host), 'listening');
  return server;
}
