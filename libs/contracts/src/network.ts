import * as z from 'zod';

/** IPv4 addresses from `first` to `last`, as numbers. */
export interface Range {
  first: number;
  last: number;
}

const OCTET = '(0|[1-9]\\d{0,2})';
const CIDR = new RegExp(`^${Array(4).fill(OCTET).join('\\.')}(?:/(0|[1-9]\\d?))?$`);
const LABEL = '[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?';
/** Its last label has a letter, so no address passes for one. */
const DOMAIN = new RegExp(`^(?=.{1,253}$)(?:${LABEL}\\.)*(?=[\\d_-]*[a-z][^.]*$)${LABEL}$`);

/** An address is a range of one. Undefined if it is neither, or has bits set past its prefix. */
export function parseCidr(text: string): Range | undefined {
  const [, a, b, c, d, bits = '32'] = CIDR.exec(text) ?? [];
  const octets = [a, b, c, d].map(Number);
  if (!octets.every((octet) => octet < 256) || Number(bits) > 32) return undefined;
  const [first, size] = [
    octets.reduce((sum, octet) => sum * 256 + octet),
    2 ** (32 - Number(bits)),
  ];
  return first % size === 0 ? { first, last: first + size - 1 } : undefined;
}

/** A name as it is compared: in lower case, with no dot at its end. */
export const plainHost = (text: string) => text.toLowerCase().replace(/\.$/, '');
export const isDomain = (text: string) => DOMAIN.test(text);
const isPattern = (text: string) => isDomain(text.replace(/^\*\./, ''));

/** `*.example.com` stands for every name below `example.com`, and not for that itself. */
export const matchesHost = (patterns: readonly string[], host: string): boolean =>
  patterns.some((each) => (each.startsWith('*.') ? host.endsWith(each.slice(1)) : each === host));

const entry = (expected: string, fits: (text: string) => boolean) =>
  z
    .string()
    .max(256)
    .overwrite(plainHost)
    .refine((text) => !text.includes('::'), { message: 'guests have no IPv6', abort: true })
    .refine(fits, `must be ${expected}`);

const RANGE = 'an IPv4 address, or a range such as 203.0.113.0/24';
export const hostPattern = entry('a name such as example.com or *.example.com', isPattern);
export const cidr = entry(RANGE, (text) => parseCidr(text) !== undefined);
const destination = entry(
  `${RANGE}, or a name such as example.com or *.example.com`,
  (text) => parseCidr(text) !== undefined || isPattern(text),
);

const MAX_POLICY_BYTES = 2560;
const mode = z.enum(['internet', 'allowlist', 'off']);

export const networkPolicy = z.object({
  mode,
  allow: z.array(z.string()),
  deny: z.array(z.string()),
});
export type NetworkPolicy = z.infer<typeof networkPolicy>;
export const OPEN_NETWORK: NetworkPolicy = { mode: 'internet', allow: [], deny: [] };

/** An entry that could have no effect is refused. */
export const networkRequest = z
  .strictObject({
    /** The default is `allowlist` if `allow` is given, and otherwise `internet`. */
    mode: mode.optional(),
    allow: z.array(destination).max(256).optional(),
    deny: z.array(cidr).max(256).optional(),
  })
  .transform(({ mode, allow, deny = [] }): NetworkPolicy => ({
    mode: mode ?? (allow ? 'allowlist' : 'internet'),
    allow: allow ?? [],
    deny,
  }))
  .superRefine((policy, context) => {
    const refuse = (message: string) => context.addIssue({ code: 'custom', message });
    const { mode, allow, deny } = policy;
    if (mode === 'off' && allow.length + deny.length > 0)
      refuse('"off" takes no "allow" or "deny"');
    if (mode === 'internet' && allow.some((each) => !parseCidr(each))) {
      refuse('a name in "allow" needs the mode "allowlist"');
    }
    if (JSON.stringify(policy).length > MAX_POLICY_BYTES) {
      refuse(`must hold at most ${MAX_POLICY_BYTES} bytes`);
    }
  });
