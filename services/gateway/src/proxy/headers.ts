import type { IncomingMessage } from 'node:http';
import { PROXY_NAMES } from '@offshoot/contracts';
import type { Visit } from './visit';

type Header = [name: string, value: string];
type Message = Pick<IncomingMessage, 'rawHeaders' | 'headers'>;

const HOP_BY_HOP = [
  ...['connection', 'keep-alive', 'proxy-authenticate', 'proxy-authorization', 'proxy-connection'],
  ...['te', 'trailer', 'transfer-encoding', 'upgrade'],
];
/** Whatever `Connection` says, these go on, or a body could be read as a second message. */
const FRAMING = ['content-length', 'host'];
const NOT_FOR_GUESTS = [
  ...[PROXY_NAMES.sandboxHeader, PROXY_NAMES.portHeader, PROXY_NAMES.tokenHeader],
  ...['cookie', 'expect', 'forwarded', 'x-forwarded-for', 'x-forwarded-host', 'x-forwarded-proto'],
];

/** The headers that are meant for the far end, as they were written. */
function endToEnd({ rawHeaders, headers }: Message, dropped: string[]): Header[] {
  const named = (headers.connection ?? '').split(',').map((name) => name.trim().toLowerCase());
  const skip = new Set([...HOP_BY_HOP, ...dropped, ...named.filter((n) => !FRAMING.includes(n))]);
  return rawHeaders.flatMap((name, at): Header[] =>
    at % 2 === 0 && !skip.has(name.toLowerCase()) ? [[name, rawHeaders[at + 1] ?? '']] : [],
  );
}

const switching = ({ headers }: Message): Header[] => [
  ['Connection', 'Upgrade'],
  ['Upgrade', headers.upgrade ?? ''],
];

/** As a flat list of names and values. */
export function headersForGuest(
  request: Message,
  { cookie }: Visit,
  from: { address: string; protocol: string; upgrades: boolean },
): string[] {
  const { host = '', 'transfer-encoding': coding } = request.headers;
  return [
    ...endToEnd(request, NOT_FOR_GUESTS),
    ...(from.upgrades ? switching(request) : [['Connection', 'close']]),
    ...(coding === undefined ? [] : [['Transfer-Encoding', coding]]),
    ...(cookie === '' ? [] : [['Cookie', cookie]]),
    ['X-Forwarded-For', from.address],
    ['X-Forwarded-Host', host],
    ['X-Forwarded-Proto', from.protocol],
  ].flat();
}

/** A guest's cookies are for its own host alone, and none may pass for the token. */
function confined(cookie: string): string[] {
  const [pair = '', ...attributes] = cookie.split(';');
  if (pair.split('=').some((part) => part.trim() === PROXY_NAMES.token)) return [];
  return [[pair, ...attributes.filter((each) => !/^\s*domain\s*(=|$)/i.test(each))].join(';')];
}

export function headersForClient(answer: Message, upgrades = false): Header[] {
  // The first would clear every guest's cookies, and the second offers a way around the proxy.
  const headers = endToEnd(answer, ['clear-site-data', 'alt-svc']).flatMap(([name, value]) =>
    (name.toLowerCase() === 'set-cookie' ? confined(value) : [value]).map((kept): Header => [
      name,
      kept,
    ]),
  );
  return upgrades ? [...headers, ...switching(answer)] : headers;
}
