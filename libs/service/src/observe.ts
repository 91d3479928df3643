import { hostname } from 'node:os';
import type { AddressInfo } from 'node:net';
import type { Bus } from '@offshoot/bus';
import { OffshootError, traceCalls } from '@offshoot/contracts';
import {
  counter,
  gauge,
  recentSpans,
  startTelemetry,
  telemetrySettings,
  type Logger,
} from '@offshoot/telemetry';
import type { RequestHandler } from 'express';
import * as z from 'zod';
import { bearerCheck, unlessForGuest } from './http';
import type { HttpServer } from './http-server';
import { secret } from './settings';

export const observeSettings = telemetrySettings.and(
  z.object({ OFFSHOOT_METRICS_TOKEN: secret.optional() }),
);

export interface ObserveOptions {
  /** Anybody may reach the service's port, so its metrics are never open. */
  isPublic?: boolean;
}

interface Parts extends ObserveOptions {
  name: string;
  /** Only a vm-host's settings have a node's id. */
  settings: z.output<typeof observeSettings> & { OFFSHOOT_NODE_ID?: unknown };
  log: Logger;
  http: Pick<HttpServer, 'app' | 'server'>;
}

const responses = counter('offshoot.http.responses', 'HTTP responses, by route and status');

const countResponse: RequestHandler = (request, response, next) => {
  response.once('close', () => {
    // The pattern, since the path is the caller's text.
    const pattern = (request.route as { path: string } | undefined)?.path;
    const route = pattern === undefined ? 'none' : `${request.method} ${pattern}`;
    const status = response.writableFinished ? `${response.statusCode}` : 'broken';
    responses.add(1, { route, status });
  });
  next();
};

/** The token opens nothing else, so a scraper needs no secret that reaches sandboxes or blobs. */
function scraperCheck(token: string | undefined, isPublic: boolean): RequestHandler {
  const allows = token === undefined ? () => !isPublic : bearerCheck(token);
  const refusal =
    token === undefined
      ? 'metrics are served on this port only when OFFSHOOT_METRICS_TOKEN is set'
      : 'send OFFSHOOT_METRICS_TOKEN as the bearer token';
  return (request, _response, next) => {
    if (allows(request.headers.authorization)) return next();
    throw new OffshootError('unauthenticated', refusal);
  };
}

/** Starts a process's telemetry, and serves it: metrics on its port, recent spans on NATS. */
export async function observe({ name: service, settings, log, http, isPublic = false }: Parts) {
  const nodeId = typeof settings.OFFSHOOT_NODE_ID === 'string' ? settings.OFFSHOOT_NODE_ID : null;
  const instanceId = nodeId ?? `${hostname()}:${(http.server.address() as AddressInfo).port}`;
  const telemetry = await startTelemetry({ service, instanceId, nodeId }, settings, log);

  const check = scraperCheck(settings.OFFSHOOT_METRICS_TOKEN, isPublic);
  http.app.use(countResponse).get('/metrics', unlessForGuest, check, async (_request, response) => {
    response.type('text/plain; version=0.0.4').send(await telemetry.scrape());
  });
  return {
    answerOn(bus: Bus): void {
      bus.serveEach(traceCalls.spans, ({ traceId }) => recentSpans(traceId, { service, nodeId }));
      gauge('offshoot.nats.connected', '1 while NATS is in reach', () => Number(bus.connected));
    },
    stop: () => telemetry.stop(),
  };
}
