import {
  OffshootError,
  parseCidr,
  SECRET_REFERENCE,
  type HeaderRules,
  type NetworkPolicy,
  type Sandbox,
} from '@offshoot/contracts';
import * as z from 'zod';
import { refused } from './route';

const EVERYTHING = '0.0.0.0/0';
const PLACEHOLDER = /\$\{e2b\.([^{}]*)\}/g;

const transform = z.strictObject({ headers: z.record(z.string(), z.string()).optional() });

export const egressFields = {
  allowOut: z.array(z.string()).optional(),
  denyOut: z.array(z.string()).optional(),
  rules: z
    .record(z.string(), z.array(z.strictObject({ transform: transform.optional() })))
    .optional(),
  egressProxy: refused('traffic leaves by the node itself'),
  dnsServers: refused('the node resolves names, and only those that the policy allows'),
};
type Egress = z.output<z.ZodObject<typeof egressFields>>;

export const networkFields = z.strictObject({
  ...egressFields,
  allowPublicTraffic: z.boolean().optional(),
  maskRequestHost: z.string().optional(),
  httpsPorts: z.array(z.number()).optional(),
  exposeLocalhostPorts: z
    .literal(true, 'false is not supported: the proxy reaches loopback')
    .optional(),
});

function covers(outer: string, inner: string): boolean {
  const [wide, narrow] = [parseCidr(outer), parseCidr(inner)];
  return !!wide && !!narrow && wide.first <= narrow.first && narrow.last <= wide.last;
}

/** For E2B any `allowOut` beats any `denyOut`. For us the narrower wins, so a covered denial goes. */
export function policyOf(
  { allowOut = [], denyOut = [] }: Egress,
  hasInternet = true,
): NetworkPolicy {
  // Guests have no IPv6, so denying it asks for nothing.
  const denied = [
    ...denyOut.filter((each) => each !== '::/0'),
    ...(hasInternet ? [] : [EVERYTHING]),
  ];
  const deny = denied.filter((each) => !allowOut.some((allowed) => covers(allowed, each)));
  const wrong = deny.find((each) => !parseCidr(each));
  if (wrong !== undefined) {
    const message = `denyOut: ${JSON.stringify(wrong)} must be an IPv4 address, or a range such as 203.0.113.0/24`;
    throw new OffshootError('invalid_request', message);
  }
  if (deny.includes(EVERYTHING)) {
    return { mode: allowOut.length > 0 ? 'allowlist' : 'off', allow: allowOut, deny: [] };
  }
  const name = allowOut.find((each) => !parseCidr(each));
  if (name !== undefined && !allowOut.includes(EVERYTHING)) {
    const message = `allowOut: ${JSON.stringify(name)} is no IPv4 address or range, and a name needs ${EVERYTHING} in denyOut`;
    throw new OffshootError('invalid_request', message);
  }
  const allow = allowOut.filter((allowed) => deny.some((each) => covers(each, allowed)));
  return { mode: 'internet', allow, deny };
}

function valueOf(text: string): string {
  const refuse = (what: string) =>
    new OffshootError('unsupported', `rules: ${what} in a header's value is not supported`);
  if (text.search(SECRET_REFERENCE) >= 0) throw refuse('the text "{secret:"');
  return text.replace(PLACEHOLDER, (placeholder, path: string) => {
    const name = /^secrets\.([\w-]+)$/.exec(path)?.[1];
    if (name === undefined) throw refuse(placeholder);
    return `{secret:${name.toLowerCase()}}`;
  });
}

/** Ours go by order: a host comes before a wildcard, and a later rule before an earlier. */
export function headersOf({ rules }: Egress): HeaderRules | undefined {
  const width = (host: string) => (host.startsWith('*') ? 1000 - host.length : 0);
  return (
    rules &&
    Object.entries(rules)
      .sort(([a], [b]) => width(a) - width(b))
      .flatMap(([host, ofHost]) =>
        ofHost
          .toReversed()
          .flatMap(({ transform }) => Object.entries(transform?.headers ?? {}))
          .map(([name, text]) => ({ host, name, value: valueOf(text) })),
      )
  );
}

export const ingressOf = (network: z.output<typeof networkFields>) => ({
  public: network.allowPublicTraffic ?? true,
  host: network.maskRequestHost?.replaceAll('${PORT}', '{port}'),
  tlsPorts: network.httpsPorts,
  errors: 'e2b' as const,
});

/** Header rules are encrypted, and are not shown. */
export function describeNetwork({ network: { mode, allow, deny }, ingress }: Sandbox) {
  const listed = <T>(list: T[]) => (list.length > 0 ? list : undefined);
  return {
    allowInternetAccess: mode !== 'off',
    network: {
      allowOut: listed(allow),
      denyOut: listed(mode === 'internet' ? deny : [EVERYTHING]),
      allowPublicTraffic: ingress.public,
      maskRequestHost: ingress.host?.replaceAll('{port}', '${PORT}'),
      httpsPorts: listed(ingress.tlsPorts),
    },
  };
}
