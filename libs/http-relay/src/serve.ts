import type { IncomingMessage, Server, ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import type { OffshootError } from '@offshoot/contracts';
import { refuseUpgrade, sendFailure } from '@offshoot/service';
import { declineUpgrade } from './decline-upgrade';
import { passRequest, passUpgrade, type Exchange } from './exchange';

export interface Relay {
  /** Decides where a request goes, and connects. It gives nothing if it has answered by itself. */
  open(request: IncomingMessage, client: ServerResponse | Duplex): Promise<Exchange | undefined>;
  /** What the client is told of a failure. */
  explain(thrown: unknown): OffshootError;
}

/** Passes on the requests and the WebSockets that reach `server`. */
export function serveRelay(server: Server, relay: Relay): void {
  server.on('request', (request: IncomingMessage, response: ServerResponse) => {
    relay
      .open(request, response)
      .then((exchange) => exchange && passRequest(exchange, response))
      .catch((thrown: unknown) => sendFailure(response, relay.explain(thrown)));
  });
  server.on('upgrade', (request: IncomingMessage, client: Duplex, early: Buffer) => {
    // Any other protocol, such as h2c, could carry requests that we do not see.
    if (request.headers.upgrade?.toLowerCase() !== 'websocket') {
      return declineUpgrade(server, request, client, early);
    }
    client.on('error', () => client.destroy());
    relay
      .open(request, client)
      .then((exchange) => exchange && passUpgrade(exchange, client, early))
      .catch((thrown: unknown) => refuseUpgrade(client, relay.explain(thrown)));
  });
}
