import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { on, once } from 'node:events';
import { connect, isIPv6 } from 'node:net';
import type { Duplex } from 'node:stream';
import * as dns from 'dns-packet';

const TIMEOUT_MS = 2000;
const ROUNDS = 2;

export interface DnsServer {
  host: string;
  port: number;
}

/** As Node lists them: `ADDRESS`, `ADDRESS:PORT` or `[ADDRESS]:PORT`. */
export function parseServer(text: string): DnsServer {
  const [, bracketed, plain, port] = /^(?:\[(.*)\]|([^:]*)):(\d+)$/.exec(text) ?? [];
  return { host: bracketed ?? plain ?? text, port: Number(port ?? 53) };
}

/** The messages of a TCP connection, each of which has its length before it. */
export async function* messagesOf(stream: Duplex): AsyncGenerator<Buffer> {
  let held = Buffer.alloc(0);
  for await (const piece of stream) {
    held = Buffer.concat([held, piece as Buffer]);
    while (held.length >= 2 && held.length >= 2 + held.readUInt16BE()) {
      yield held.subarray(2, 2 + held.readUInt16BE());
      held = held.subarray(2 + held.readUInt16BE());
    }
  }
}

export const withLength = (message: Buffer) =>
  Buffer.concat([Buffer.from([message.length >> 8, message.length & 255]), message]);

async function overUdp({ host, port }: DnsServer, query: Buffer, signal: AbortSignal) {
  const socket = createSocket(isIPv6(host) ? 'udp6' : 'udp4');
  try {
    socket.connect(port, host);
    await once(socket, 'connect', { signal });
    const messages = on(socket, 'message', { signal }) as AsyncIterable<[Buffer]>;
    socket.send(query);
    for await (const [reply] of messages) {
      if (reply.subarray(0, 2).equals(query.subarray(0, 2))) return reply;
    }
    throw new Error('the socket closed');
  } finally {
    socket.on('error', () => undefined).close();
  }
}

async function overTcp(server: DnsServer, query: Buffer, signal: AbortSignal) {
  const socket = connect({ ...server, signal });
  socket.write(withLength(query));
  for await (const reply of messagesOf(socket)) return reply;
  throw new Error('the server hung up');
}

/** Asks the node's own servers. The query is ours, so of a guest's bytes only the name goes on. */
export async function ask(servers: DnsServer[], question: dns.Question): Promise<Buffer> {
  const query = dns.encode({
    type: 'query',
    id: randomInt(0x10000),
    flags: dns.RECURSION_DESIRED,
    questions: [question],
  });
  let failure: unknown = new Error('the node has no DNS server');
  for (const server of Array<DnsServer[]>(ROUNDS).fill(servers).flat()) {
    try {
      const reply = await overUdp(server, query, AbortSignal.timeout(TIMEOUT_MS));
      if (!(reply.readUInt16BE(2) & dns.TRUNCATED_RESPONSE)) return reply;
      return await overTcp(server, query, AbortSignal.timeout(TIMEOUT_MS));
    } catch (error) {
      failure = error;
    }
  }
  throw failure;
}

export const addressesIn = (reply: Buffer): string[] =>
  (dns.decode(reply).answers ?? []).flatMap((answer) => (answer.type === 'A' ? answer.data : []));
