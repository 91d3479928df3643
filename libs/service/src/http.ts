import { createHash, timingSafeEqual } from 'node:crypto';
import {
  request,
  STATUS_CODES,
  type ClientRequest,
  type RequestOptions,
  type ServerResponse,
} from 'node:http';
import { request as secureRequest } from 'node:https';
import { pipeline, type Duplex } from 'node:stream';
import { OffshootError, PROXY_NAMES, TUNNEL_PROTOCOL } from '@offshoot/contracts';
import type { RequestHandler } from 'express';

const digest = (text: string) => createHash('sha256').update(text).digest();

export const bearerOf = (header = '') => /^Bearer +(\S+)\s*$/i.exec(header)?.[1];

/** Checks `Authorization` headers against one secret, in time that reveals nothing of it. */
export function bearerCheck(secret: string): (header: string | undefined) => boolean {
  const expected = digest(secret);
  return (header) => {
    const given = bearerOf(header);
    return given !== undefined && timingSafeEqual(digest(given), expected);
  };
}

/** Guards the routes on which services pass bulk bytes to each other. */
export function requireClusterToken(token: string): RequestHandler {
  const allows = bearerCheck(token);
  return (request, response, next) => {
    if (allows(request.headers.authorization)) return next();
    sendFailure(response, new OffshootError('unauthenticated', 'the cluster token is wrong'));
  };
}

/** For a service's own routes, whose paths a guest's server may have too. */
export const unlessForGuest: RequestHandler = (request, _response, next) =>
  next(request.get(PROXY_NAMES.e2bSandboxHeader) === undefined ? undefined : 'route');

/** Starts a request to another service, whose URL may be `http:` or `https:`. */
export const requestPeer = (url: string | URL, options: RequestOptions): ClientRequest =>
  (new URL(url).protocol === 'https:' ? secureRequest : request)(url, options);

const envelope = (error: OffshootError) => JSON.stringify({ ok: false, error: error.toBody() });

/** Once a body has begun, only a broken connection can tell the client that it is incomplete. */
export function sendFailure(response: ServerResponse, error: OffshootError): void {
  if (response.writableEnded) return;
  if (response.headersSent) return void response.destroy();
  response.writeHead(error.status, { 'content-type': 'application/json' }).end(envelope(error));
}

/** Answers a request to upgrade with an ordinary error. */
export function refuseUpgrade(socket: Duplex, error: OffshootError): void {
  const body = envelope(error);
  const head = [
    `HTTP/1.1 ${error.status} ${STATUS_CODES[error.status]}`,
    'content-type: application/json',
    `content-length: ${Buffer.byteLength(body)}`,
    'connection: close',
  ];
  socket.end(`${head.join('\r\n')}\r\n\r\n${body}`, () => socket.destroy());
}

/** Joins two connections until both directions have ended or either side fails. */
export function joinSockets(client: Duplex, target: Duplex): void {
  client.allowHalfOpen = target.allowHalfOpen = true;
  const ended = (error: Error | null) => {
    if (error) for (const side of [client, target]) side.destroy();
  };
  pipeline(client, target, ended);
  pipeline(target, client, ended);
}

/** Accepts a request to upgrade. `early` is what the client sent before our answer. */
export function upgradeToTunnel(client: Duplex, early: Buffer, target: Duplex): void {
  client.write(
    `HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: ${TUNNEL_PROTOCOL}\r\n\r\n`,
  );
  if (early.length > 0) client.unshift(early);
  joinSockets(client, target);
}
