import { INTERPRETER_PORT, PROXY_NAMES } from '@offshoot/contracts';
import { endToEnd, type Header, type Message } from '@offshoot/http-relay';
import { E2B_HEADERS } from '../e2b/wire';
import type { Visit } from './visit';

const NOT_FOR_GUESTS = [
  ...[PROXY_NAMES.sandboxHeader, PROXY_NAMES.portHeader, PROXY_NAMES.tokenHeader],
  ...[E2B_HEADERS.sandboxHeader, E2B_HEADERS.portHeader, E2B_HEADERS.tokenHeader],
  ...['cookie', 'forwarded', 'x-forwarded-for', 'x-forwarded-host', 'x-forwarded-proto'],
];

/** With `host`, the guest sees that in place of the visitor's. */
export function headersForGuest(
  request: Message,
  { cookie, port, byE2bHeaders }: Visit,
  from: { address: string; protocol: string },
  host?: string,
): Header[] {
  const cookies: Header[] = cookie === '' ? [] : [['Cookie', cookie]];
  const hosts: Header[] = host === undefined ? [] : [['Host', host]];
  const dropped = [
    ...NOT_FOR_GUESTS,
    ...(host === undefined ? [] : ['host']),
    ...(byE2bHeaders && port === INTERPRETER_PORT ? [E2B_HEADERS.accessHeader] : []),
  ];
  return [
    ...hosts,
    ...endToEnd(request, dropped),
    ...cookies,
    ['X-Forwarded-For', from.address],
    ['X-Forwarded-Host', request.headers.host ?? ''],
    ['X-Forwarded-Proto', from.protocol],
  ];
}

/** A guest's cookies are for its own host alone, and none may pass for the token. */
function confined(cookie: string): string[] {
  const [pair = '', ...attributes] = cookie.split(';');
  if (pair.split('=').some((part) => part.trim() === PROXY_NAMES.token)) return [];
  return [[pair, ...attributes.filter((each) => !/^\s*domain\s*(=|$)/i.test(each))].join(';')];
}

export function headersForClient(answer: Message): Header[] {
  // The first would clear every guest's cookies, and the second offers a way around the proxy.
  return endToEnd(answer, ['clear-site-data', 'alt-svc']).flatMap(([name, value]) =>
    (name.toLowerCase() === 'set-cookie' ? confined(value) : [value]).map((kept): Header => [
      name,
      kept,
    ]),
  );
}
