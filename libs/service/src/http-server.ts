import { once } from 'node:events';
import { createServer, type Server, type ServerResponse } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import { isIPv6, type AddressInfo } from 'node:net';
import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { logFailure } from '@offshoot/bus';
import { OffshootError } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { covers, readIdentity } from '@offshoot/tls';
import express, { type ErrorRequestHandler, type Express } from 'express';
import { sendFailure, unlessForGuest } from './http';
import type { CommonSettings } from './settings';

const EVERY_ADDRESS = ['0.0.0.0', '::'];

export interface HttpServer {
  /** For the service's own routes. What one of them throws is sent in the reply envelope. */
  app: Express;
  server: Server;
  /** Where other services reach it. */
  url: string;
  /** Starts to serve `app`. Until then there is only health. */
  open(isReady: () => boolean): void;
  /** Takes no more requests, waits for those in flight, and tells any that remain to retry. */
  drain(graceMs: number): Promise<void>;
}

/** Each service's one port, which has /healthz and /readyz from the start. */
export async function startHttpServer(settings: CommonSettings, log: Logger): Promise<HttpServer> {
  const plain = () => express().disable('x-powered-by').disable('etag');
  const [root, app] = [plain(), plain()];
  const inFlight = new Set<ServerResponse>();
  let ready: (() => boolean) | undefined;
  const notServing = () => new OffshootError('unavailable', 'the service is starting or stopping');

  root.get('/healthz', unlessForGuest, (_request, response) => response.json({ healthy: true }));
  root.get('/readyz', unlessForGuest, (_request, response) => {
    const isReady = ready?.() ?? false;
    response.status(isReady ? 200 : 503).json({ ready: isReady });
  });
  root.use((_request, response, next) => {
    if (!ready) throw notServing();
    inFlight.add(response.once('close', () => inFlight.delete(response)));
    next();
  }, app);
  root.use(({ method, path }) => {
    const route = JSON.stringify(`${method} ${path.slice(0, 100)}`);
    throw new OffshootError('not_found', `there is no route ${route}`);
  });
  // Express knows an error handler by its four parameters.
  // eslint-disable-next-line @typescript-eslint/no-unused-vars
  root.use(((thrown, request, response, _next) => {
    // A client that hung up caused the error, and has no use for it.
    if (response.destroyed) return log.debug({ err: thrown as unknown }, 'a transfer broke off');
    const error =
      thrown instanceof URIError
        ? new OffshootError('invalid_request', 'the path is malformed')
        : (thrown as unknown);
    sendFailure(response, logFailure(log, request.path, error));
  }) satisfies ErrorRequestHandler);

  const { OFFSHOOT_TLS_CERT: certPath, OFFSHOOT_TLS_KEY: keyPath } = settings;
  const tls = certPath && keyPath ? readIdentity(certPath, keyPath) : undefined;
  // An upload may take any time. Slow headers still time out.
  const limits = { requestTimeout: 0, headersTimeout: 60_000, noDelay: true };
  // A tunnel's client may end its side first, as it may without TLS.
  const server = tls
    ? createSecureServer({ ...limits, cert: tls.cert, key: tls.key, allowHalfOpen: true }, root)
    : createServer(limits, root);
  server.keepAliveTimeout = 65_000;
  await once(server.listen(settings.OFFSHOOT_PORT, settings.OFFSHOOT_HOST), 'listening');
  const { address, port } = server.address() as AddressInfo;
  const host =
    settings.OFFSHOOT_ADVERTISE_HOST ?? (EVERY_ADDRESS.includes(address) ? hostname() : address);
  const url =
    settings.OFFSHOOT_ADVERTISE_URL?.replace(/\/$/, '') ??
    `${tls ? 'https' : 'http'}://${isIPv6(host) ? `[${host}]` : host}:${port}`;
  if (tls && !covers(tls.leaf, new URL(url).hostname)) {
    log.warn({ url }, 'the certificate does not name this host: set OFFSHOOT_ADVERTISE_HOST');
  }

  return {
    app,
    server,
    url,
    open: (isReady) => (ready = isReady),
    async drain(graceMs) {
      ready = undefined;
      const deadline = performance.now() + graceMs;
      while (inFlight.size > 0 && performance.now() < deadline) await sleep(10);
      for (const response of inFlight) sendFailure(response, notServing());
    },
  };
}
