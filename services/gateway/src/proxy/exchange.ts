import { request as httpRequest, type IncomingMessage, type ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { OffshootError } from '@offshoot/contracts';
import { joinSockets } from '@offshoot/service';
import { headersForClient, headersForGuest } from './headers';
import type { Visit } from './visit';

/** A client's request, and the connection to the guest that is there for it alone. */
export interface Exchange {
  request: IncomingMessage;
  visit: Visit;
  guest: Duplex;
  /** As the client sees it. */
  protocol: string;
}

const noAnswer = ({ id, port }: Visit, cause?: unknown) =>
  new OffshootError('connection_refused', `port ${port} of sandbox ${id} gave no HTTP answer`, {
    cause,
    retryable: false,
  });

/** Resolves with the head of the guest's answer. `switched` is set if it has changed protocols. */
function ask({ request, visit, guest, protocol }: Exchange, upgrades: boolean) {
  const address = request.socket.remoteAddress ?? '';
  const outgoing = httpRequest({
    createConnection: () => guest as Socket,
    method: request.method,
    path: visit.path,
    headers: headersForGuest(request, visit, { address, protocol, upgrades }),
  });
  const answered = new Promise<{ answer: IncomingMessage; switched?: Buffer }>(
    (resolve, reject) => {
      outgoing.once('response', (answer) => resolve({ answer }));
      if (upgrades)
        outgoing.once('upgrade', (answer, _, switched) => resolve({ answer, switched }));
      outgoing.on('error', (cause) => reject(noAnswer(visit, cause)));
      outgoing.once('close', () => reject(noAnswer(visit)));
    },
  );
  return { outgoing, answered };
}

const isFinal = (status = 0) => status >= 200 && status <= 599;

/** Bodies stream both ways, so server-sent events pass as they come. */
export async function passRequest(exchange: Exchange, response: ServerResponse): Promise<void> {
  const { request, visit } = exchange;
  const { outgoing, answered } = ask(exchange, false);
  try {
    outgoing.flushHeaders();
    request.pipe(outgoing);
    const { answer } = await answered;
    if (!isFinal(answer.statusCode)) throw noAnswer(visit);
    response.writeHead(answer.statusCode ?? 0, headersForClient(answer).flat()).flushHeaders();
    // Either side may hang up. The broken connection is all that the other can be told.
    await pipeline(answer, response).catch(() => undefined);
  } finally {
    request.unpipe().resume();
  }
}

export async function passUpgrade(
  exchange: Exchange,
  client: Duplex,
  early: Buffer,
): Promise<void> {
  const { guest, visit } = exchange;
  const { outgoing, answered } = ask(exchange, true);
  outgoing.end();
  const { answer, switched } = await answered;
  if (!switched && !isFinal(answer.statusCode)) throw noAnswer(visit);
  const head = [
    `HTTP/1.1 ${answer.statusCode} ${switched ? 'Switching Protocols' : 'Not Upgraded'}`,
    ...headersForClient(answer, switched !== undefined).map(([name, value]) => `${name}: ${value}`),
    ...(switched ? [] : ['Connection: close']),
  ];
  client.write(`${head.join('\r\n')}\r\n\r\n`, 'latin1');
  if (!switched)
    return pipeline(answer, client).then(
      () => void client.destroy(),
      () => undefined,
    );
  if (switched.length > 0) guest.unshift(switched);
  if (early.length > 0) client.unshift(early);
  joinSockets(client, guest);
}
