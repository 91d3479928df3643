import type { IncomingHttpHeaders } from 'node:http';
import { OffshootError, PROXY_NAMES, token as plainName } from '@offshoot/contracts';
import { E2B_HEADERS } from '../e2b/wire';

const MAX_COOKIES_TRIED = 8;
const TOKEN_PREFIX = `${PROXY_NAMES.token}=`;

export interface GuestPort {
  id: string;
  port: number;
}

/** What a request to the proxy asks for. */
export interface Visit extends GuestPort {
  /** The port's own origin, if the request named it by its host. */
  origin: string | undefined;
  /** With no token in it. */
  path: string;
  /** The cookies that are the guest's. */
  cookie: string;
  tokens: string[];
  /** A browser has followed a link with the token in it. */
  isLink: boolean;
  /** It named the port as E2B's SDKs do. */
  byE2bHeaders: boolean;
}

export const originOf = ({ protocol, host }: URL, { id, port }: GuestPort) =>
  `${protocol}//${port}-${id}.${host}`;

function guestPortOf(id: unknown, port: unknown): GuestPort | undefined {
  const isPort = typeof port === 'string' && /^[1-9]\d{0,4}$/.test(port) && Number(port) < 65_536;
  const name = plainName.safeParse(id);
  return isPort && name.success ? { id: name.data, port: Number(port) } : undefined;
}

function targetOf(headers: IncomingHttpHeaders, { hostname: domain }: URL) {
  const byE2bHeaders = headers[E2B_HEADERS.sandboxHeader] !== undefined;
  const { sandboxHeader, portHeader } = byE2bHeaders ? E2B_HEADERS : PROXY_NAMES;
  const host = (headers.host ?? '').toLowerCase().replace(/\.?(:\d*)?$/, '');
  const [, port, id, rest] = /^(\d+)-([^.]+)\.(.+)$/.exec(host) ?? [];
  const byHost = rest === domain ? guestPortOf(id, port) : undefined;
  const hasHeaders = (headers[sandboxHeader] ?? headers[portHeader]) !== undefined;
  // With both, one guest's page could show another's answers in its own origin.
  const target = byHost ?? guestPortOf(headers[sandboxHeader], headers[portHeader]);
  if (target && !(byHost && hasHeaders))
    return { ...target, byE2bHeaders, isByHost: byHost !== undefined };
  throw new OffshootError(
    'invalid_request',
    `name a guest's port either by the host PORT-ID.${domain}, or by the headers ${sandboxHeader} and ${portHeader}`,
  );
}

/** Splits `NAME=VALUE` pairs into our tokens and the rest, which stay as they were written. */
function sift(pairs: string[]): { tokens: string[]; others: string[] } {
  const isOurs = (pair: string) => pair.trimStart().startsWith(TOKEN_PREFIX);
  return {
    tokens: pairs.filter(isOurs).map((pair) => pair.trim().slice(TOKEN_PREFIX.length)),
    others: pairs.filter((pair) => !isOurs(pair)),
  };
}

/**
 * Guests are the same site to a browser, so it sends one's cookie with another's requests. Only the
 * port's own pages, and a person who goes to it, may use the cookie.
 */
function mayUseCookie(headers: IncomingHttpHeaders, method: string, origin: string): boolean {
  if (headers.origin !== undefined) return headers.origin === origin;
  const isForeign = ['same-site', 'cross-site'].includes(String(headers['sec-fetch-site']));
  return !isForeign || (method === 'GET' && headers['sec-fetch-dest'] === 'document');
}

export function parseVisit(
  {
    headers,
    method = 'GET',
    url = '',
  }: { headers: IncomingHttpHeaders; method?: string; url?: string },
  proxyUrl: URL,
): Visit {
  const { isByHost, ...target } = targetOf(headers, proxyUrl);
  if (!url.startsWith('/'))
    throw new OffshootError('invalid_request', 'the path must start with "/"');
  const origin = isByHost ? originOf(proxyUrl, target) : undefined;
  const split = url.indexOf('?');
  const query = sift(split < 0 ? [] : url.slice(split + 1).split('&'));
  const rest = query.others.length > 0 ? `?${query.others.join('&')}` : '';
  const cookies = sift(headers.cookie?.split(';') ?? []);
  const inHeader = headers[PROXY_NAMES.tokenHeader] ?? headers[E2B_HEADERS.tokenHeader];
  const inCookies = origin && mayUseCookie(headers, method, origin) ? cookies.tokens : [];
  const isPage = method === 'GET' && !headers.upgrade && /text\/html/.test(headers.accept ?? '');
  return {
    ...target,
    origin,
    path: split < 0 ? url : url.slice(0, split) + rest,
    cookie: cookies.others.join(';').trim(),
    // A guest can plant cookies of this name for its neighbours, so there may be several.
    tokens: [inHeader ?? [], query.tokens.slice(0, 1), inCookies.slice(-MAX_COOKIES_TRIED)].flat(),
    isLink: isByHost && isPage && query.tokens.length > 0,
  };
}
