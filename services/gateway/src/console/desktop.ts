import type { IncomingMessage } from 'node:http';
import { pipeline, type Duplex } from 'node:stream';
import { createWebSocketStream, WebSocketServer } from 'ws';
import type { Guard } from '../access/guard';
import { STREAM_RULES } from '../access/rules';
import type { Transfers } from '../transfers';

const PATH = '/console/desktop';
const VNC_PORT = 5900;
/** A browser sends only keys, moves and its clipboard. */
const MAX_MESSAGE_BYTES = 2 ** 20;

const sockets = new WebSocketServer({
  noServer: true,
  clientTracking: false,
  maxPayload: MAX_MESSAGE_BYTES,
  handleProtocols: () => 'vnc',
});

export const isForDesktop = ({ url = '' }: IncomingMessage) => url.startsWith(`${PATH}?`);

/** Joins a WebSocket to a guest's VNC server, as a tunnel like any other. */
export async function relayDesktop(
  { guard, transfers }: { guard: Guard; transfers: Transfers },
  request: IncomingMessage,
  client: Duplex,
  early: Buffer,
): Promise<void> {
  // A browser can set no other header here.
  const hex = /\bkey\.([0-9a-f]+)/.exec(request.headers['sec-websocket-protocol'] ?? '')?.[1];
  const authorization = hex && `Bearer ${Buffer.from(hex, 'hex').toString()}`;
  const principal = await guard.admit(authorization, STREAM_RULES.tunnel.name);
  const query = `${request.url?.slice(PATH.length)}&port=${VNC_PORT}`;
  await transfers.tunnel({ principal, query, client }, (guest) => {
    client.once('close', () => guest.destroy());
    sockets.handleUpgrade(request, client, early, (socket) => {
      const browser = createWebSocketStream(socket);
      // Either side may hang up, which ends the other.
      pipeline(browser, guest, browser, () => client.destroy());
    });
  });
}
