import type { IncomingMessage } from 'node:http';

export type Header = [name: string, value: string];
export type Message = Pick<IncomingMessage, 'rawHeaders' | 'headers'>;

const HOP_BY_HOP = [
  'connection',
  'keep-alive',
  'proxy-authenticate',
  'proxy-authorization',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
  'expect',
];
/** Whatever `Connection` says, these go on, or a body could be read as a second message. */
const FRAMING = ['content-length', 'host'];

/** The headers that are meant for the far end, as they were written, but for those `dropped`. */
export function endToEnd({ rawHeaders, headers }: Message, dropped: string[] = []): Header[] {
  const named = (headers.connection ?? '').split(',').map((name) => name.trim().toLowerCase());
  const skip = new Set([...HOP_BY_HOP, ...dropped, ...named.filter((n) => !FRAMING.includes(n))]);
  return rawHeaders.flatMap((name, at): Header[] =>
    at % 2 === 0 && !skip.has(name.toLowerCase()) ? [[name, rawHeaders[at + 1] ?? '']] : [],
  );
}
