import { isIP } from 'node:net';
import { UnusableError, wholeNumber } from '@offshoot/service';
import { readIdentity, type Identity } from '@offshoot/tls';
import * as z from 'zod';

function isOrigin(text: string): boolean {
  if (!URL.canParse(text)) return false;
  const { protocol, hostname, origin, href } = new URL(text);
  const isName = /^[a-z0-9.-]+$/.test(hostname) && isIP(hostname) === 0;
  return /^https?:$/.test(protocol) && isName && href === `${origin}/`;
}

export const proxySettings = {
  /** Without it, this replica serves no guest's port. */
  OFFSHOOT_PROXY_PORT: wholeNumber(1, 65_535).optional(),
  /** Where clients reach the proxy. Each port of each guest has a name one level below its host. */
  OFFSHOOT_PROXY_URL: z
    .string()
    .refine(isOrigin, 'must be http(s)://DOMAIN[:PORT], with a name and not an address')
    .optional(),
  OFFSHOOT_PROXY_TLS_CERT: z.string().optional(),
  OFFSHOOT_PROXY_TLS_KEY: z.string().optional(),
};

type Settings = z.output<z.ZodObject<typeof proxySettings>> &
  Partial<Record<'OFFSHOOT_TLS_CERT' | 'OFFSHOOT_TLS_KEY', string>>;

/** The proxy's own certificate, or else the gateway's. */
export function proxyIdentity(settings: Settings): Identity | undefined {
  const { OFFSHOOT_PROXY_TLS_CERT: ownCert, OFFSHOOT_PROXY_TLS_KEY: ownKey } = settings;
  if ((ownCert === undefined) !== (ownKey === undefined)) {
    throw new UnusableError('OFFSHOOT_PROXY_TLS_CERT and OFFSHOOT_PROXY_TLS_KEY go together');
  }
  const [cert, key] = [ownCert ?? settings.OFFSHOOT_TLS_CERT, ownKey ?? settings.OFFSHOOT_TLS_KEY];
  try {
    return cert && key ? readIdentity(cert, key) : undefined;
  } catch (cause) {
    throw new UnusableError(`OFFSHOOT_PROXY_TLS_CERT: ${(cause as Error).message}`, { cause });
  }
}

/** Undefined if the cluster has no proxy. */
export function proxyUrlOf(settings: Settings, isSecure: boolean): URL | undefined {
  const { OFFSHOOT_PROXY_URL: url, OFFSHOOT_PROXY_PORT: port } = settings;
  if (url !== undefined) return new URL(url);
  return port === undefined ? undefined : new URL(`http${isSecure ? 's' : ''}://localhost:${port}`);
}
