import { request as httpRequest, type IncomingMessage, type ServerResponse } from 'node:http';
import { PassThrough, type Duplex, type Transform } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { OffshootError } from '@offshoot/contracts';
import type { Header, Message } from './headers';

/** A client's request, and a connection to a server that is there for it alone. Both may be hostile. */
export interface Exchange {
  request: IncomingMessage;
  server: Duplex;
  /** For errors. */
  serverName: string;
  path: string;
  /** End-to-end ones only, here and in the answer. */
  headers: Header[];
  headersOfAnswer(answer: Message): Header[];
  /** Passes on the words of the answer's status line, which no filter sees. */
  keepsReason?: true;
  /** What the server's bytes pass through. It must keep their number. */
  filter?(): Transform;
}

const SWITCHING: Header[] = [
  ['Connection', 'Upgrade'],
  ['Upgrade', 'websocket'],
];

const noAnswer = ({ serverName }: Exchange, cause?: unknown) =>
  new OffshootError('connection_refused', `${serverName} gave no HTTP answer`, {
    cause,
    retryable: false,
  });

/** Gives the head of the server's answer. `switched` is set if it has changed protocols. */
function ask(exchange: Exchange, upgrades: boolean) {
  const { request, server, path, headers } = exchange;
  const coding = request.headers['transfer-encoding'];
  const ofHop = upgrades ? SWITCHING : [['Connection', 'close']];
  const outgoing = httpRequest({
    createConnection: () => server,
    method: request.method,
    path,
    headers: [
      ...headers,
      ...ofHop,
      coding === undefined ? [] : ['Transfer-Encoding', coding],
    ].flat(),
  });
  const answered = new Promise<{ answer: IncomingMessage; switched?: Buffer }>(
    (resolve, reject) => {
      outgoing.once('response', (answer) => {
        const { statusCode = 0 } = answer;
        if (statusCode >= 200 && statusCode <= 599) resolve({ answer });
        else reject(noAnswer(exchange));
      });
      if (upgrades)
        outgoing.once('upgrade', (answer, _, switched) => resolve({ answer, switched }));
      outgoing.on('error', (cause) => reject(noAnswer(exchange, cause)));
      outgoing.once('close', () => reject(noAnswer(exchange)));
    },
  );
  return { outgoing, answered };
}

const filterOf = (exchange: Exchange) => exchange.filter?.() ?? new PassThrough();

/** Bodies stream both ways, so server-sent events pass as they come. */
export async function passRequest(exchange: Exchange, response: ServerResponse): Promise<void> {
  const { request, server } = exchange;
  if (response.destroyed) return void server.destroy();
  response.once('close', () => server.destroy());
  const { outgoing, answered } = ask(exchange, false);
  try {
    outgoing.flushHeaders();
    request.pipe(outgoing);
    const { answer } = await answered;
    const { statusCode = 0, statusMessage = '' } = answer;
    if (exchange.keepsReason && /^[ -~]+$/.test(statusMessage))
      response.statusMessage = statusMessage;
    response.writeHead(statusCode, exchange.headersOfAnswer(answer).flat());
    response.flushHeaders();
    // Either side may hang up. The broken connection is all that the other can be told.
    await pipeline(answer, filterOf(exchange), response).catch(() => undefined);
  } finally {
    request.unpipe().resume();
  }
}

/** For a WebSocket. `early` is what the client has sent after its request. */
export async function passUpgrade(
  exchange: Exchange,
  client: Duplex,
  early: Buffer,
): Promise<void> {
  const { server } = exchange;
  if (client.destroyed) return void server.destroy();
  // What the client sent last must still reach the server.
  client.once('close', () => server.end(() => server.destroy()));
  const { outgoing, answered } = ask(exchange, true);
  outgoing.end();
  const { answer, switched } = await answered;
  const headers = [...exchange.headersOfAnswer(answer), ...(switched ? SWITCHING : [])];
  const head = [
    `HTTP/1.1 ${answer.statusCode} ${switched ? 'Switching Protocols' : 'Not Upgraded'}`,
    ...headers.map(([name, value]) => `${name}: ${value}`),
    ...(switched ? [] : ['Connection: close']),
  ];
  client.write(`${head.join('\r\n')}\r\n\r\n`, 'latin1');
  if (switched?.length) server.unshift(switched);
  if (switched && early.length > 0) client.unshift(early);
  await Promise.all([
    pipeline(switched ? server : answer, filterOf(exchange), client),
    switched && pipeline(client, server),
  ]).catch(() => undefined);
  client.destroy();
}
