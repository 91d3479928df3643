import fc from 'fast-check';
import { expect, test } from 'vitest';
import { api, parseCidr, parseRequest } from '@offshoot/contracts';
import { headersOf, policyOf } from './network';

const holds = (range, address) =>
  parseCidr(range).first <= address && address <= parseCidr(range).last;
const width = (range) => parseCidr(range).last - parseCidr(range).first;

/** As docs/reference/network.md has it: the narrowest entry decides, and `deny` wins a tie. */
function weAllow({ mode, allow, deny }, address) {
  const entries = [...deny.map((range) => [range, false]), ...allow.map((range) => [range, true])];
  const [narrowest] = entries
    .filter(([range]) => holds(range, address))
    .sort(([a], [b]) => width(a) - width(b));
  return narrowest?.[1] ?? mode === 'internet';
}

test('a policy is valid, and lets through just what E2B would, where any allowance beats any denial', () => {
  const small = fc
    .tuple(fc.nat(15), fc.nat(4))
    .map(([at, bits]) => `203.0.113.${(at >> bits) << bits}/${32 - bits}`);
  const ranges = fc.array(fc.oneof({ weight: 8, arbitrary: small }, fc.constant('0.0.0.0/0')), {
    maxLength: 4,
  });
  const check = (allowOut, denyOut, hasInternet) => {
    const network = policyOf({ allowOut, denyOut }, hasInternet);
    parseRequest(api['sandbox.update'].request, { id: 'a', network });
    for (let last = 0; last <= 16; last++) {
      const address = parseCidr(`203.0.113.${last}`).first;
      const within = (list) => list.some((range) => holds(range, address));
      expect(weAllow(network, address)).toBe(within(allowOut) || (hasInternet && !within(denyOut)));
    }
  };
  fc.assert(fc.property(ranges, ranges, fc.boolean(), check), { seed: 1, numRuns: 500 });
});

test('a name that would change nothing is refused', () => {
  expect(() => policyOf({ allowOut: ['a.test'] })).toThrow(/a name needs 0.0.0.0\/0 in denyOut/);
  expect(policyOf({ allowOut: ['a.test'] }, false)).toEqual({
    mode: 'allowlist',
    allow: ['a.test'],
    deny: [],
  });
});

test("a host's rules come before a wildcard's, and no text passes for a secret by chance", () => {
  const setting = (...values) => values.map((A) => ({ transform: { headers: { A } } }));
  const rules = { '*.test': setting('wide'), 'a.test': setting('early', 'x ${e2b.secrets.Key}') };
  expect(headersOf({ rules }).map(({ value }) => value)).toEqual([
    'x {secret:key}',
    'early',
    'wide',
  ]);
  expect(() => headersOf({ rules: { 'a.test': setting('{secret:key}') } })).toThrow(
    /not supported/,
  );
});
