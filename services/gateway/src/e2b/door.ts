import { logFailure } from '@offshoot/bus';
import { passRequest } from '@offshoot/http-relay';
import { Router, type ErrorRequestHandler, type Express } from 'express';
import { buildRoutes } from './control/builds';
import { mount } from './control/route';
import { sandboxRoutes } from './control/sandboxes';
import { secretRoutes } from './control/secrets';
import { snapshotRoutes } from './control/snapshots';
import { templateRoutes } from './control/templates';
import { volumeContentRoutes } from './control/volume-content';
import { volumeRoutes } from './control/volumes';
import { EnvdTokens } from './envd-tokens';
import { serveEnvd } from './envd/envd';
import { sendFailure, unsupported } from './failures';
import type { E2bParts } from './parts';
import { E2B_HEADERS, ENVD_PORT } from './wire';

/** Serves the E2B protocol on the API's listener, as a translation onto our own API. */
export function openE2bDoor(app: Express, parts: E2bParts) {
  const envdTokens = new EnvdTokens(parts);
  const envd = serveEnvd(parts, envdTokens);
  const door = Router();

  door.use(async (request, response, next) => {
    const id = request.get(E2B_HEADERS.sandboxHeader);
    if (id === undefined) return next();
    if (request.get(E2B_HEADERS.portHeader) === ENVD_PORT) return envd.named(id, request, response);
    const exchange = await parts.visits.open(request, response);
    if (exchange) await passRequest(exchange, response);
  });
  door.all('/files', envd.signed);
  mount(door, parts, {
    ...sandboxRoutes(parts, envdTokens),
    ...snapshotRoutes,
    ...buildRoutes(parts),
    ...templateRoutes,
    ...volumeRoutes(parts),
    ...volumeContentRoutes(parts),
    ...secretRoutes,
  });
  door.use((request, _response, next) => {
    const { method, path } = request;
    if (request.get(E2B_HEADERS.keyHeader) === undefined || path.startsWith('/v1/')) return next();
    throw unsupported(`${method} ${path.slice(0, 100)}`, 'this route of E2B has no counterpart');
  });
  door.use(((thrown, request, response, next) => {
    // A refusal is seen only by a client that can finish sending.
    request.unpipe().resume();
    if (response.destroyed || thrown instanceof URIError) return next(thrown);
    sendFailure(response, logFailure(parts.log, request.path, thrown));
  }) satisfies ErrorRequestHandler);

  app.use(door);
  return { sweep: envdTokens.sweep };
}
