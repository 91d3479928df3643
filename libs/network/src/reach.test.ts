import fc from 'fast-check';
import { expect, test } from 'vitest';
import { api, parseCidr } from '@offshoot/contracts';
import { dotted, rangesOf } from './addresses';
import { Reach } from './reach';

const bounds = {
  opened: rangesOf(['10.9.0.0/16']),
  closed: rangesOf(['198.51.100.200', '10.9.9.9']),
};
const reachOf = (network) =>
  new Reach(api['sandbox.update'].request.parse({ id: 's', network }).network, bounds);
const OUT_OF_BOUNDS = [
  ...['0.0.0.0', '10.1.2.3', '10.9.9.9', '100.100.100.200', '127.0.0.1', '168.63.129.16'],
  ...['169.254.169.254', '172.31.255.255', '192.0.0.1', '192.168.0.1', '198.51.100.200'],
  ...['224.0.0.1', '240.111.0.1', '255.255.255.255'],
];

test('the narrowest entry decides, and a denial wins a tie', () => {
  const reach = reachOf({
    allow: ['8.0.0.0/8', '8.8.8.8', '9.9.9.9'],
    deny: ['8.8.0.0/16', '9.9.9.9'],
  });
  const addresses = ['8.1.1.1', '8.8.4.4', '8.8.8.8', '9.9.9.9', '1.1.1.1'];
  expect(addresses.filter((address) => reach.allows(address))).toEqual(['8.1.1.1', '8.8.8.8']);
});

test('a name opens no address that is denied or out of bounds, and a wildcard only what is below it', () => {
  const reach = reachOf({ allow: ['*.Example.com'], deny: ['8.8.8.8'] });
  const hosts = [
    'a.example.com',
    'a.b.example.com',
    'example.com',
    'badexample.com',
    'a.example.com.evil',
  ];
  expect(hosts.filter((host) => reach.allows('1.1.1.1', host))).toEqual(hosts.slice(0, 2));
  expect(
    ['8.8.8.8', ...OUT_OF_BOUNDS].filter((address) => reach.allows(address, hosts[0])),
  ).toEqual([]);
});

test('an entry that can open nothing is found, and one that opens a part is not', () => {
  const futile = (entry) => reachOf({ allow: [entry] }).futileEntry();
  expect(
    ['10.0.0.0/8', '0.0.0.0/0', '10.9.1.1', '10.1.0.0/16', '169.254.169.254'].flatMap(
      (e) => futile(e) ?? [],
    ),
  ).toEqual([...['10.1.0.0/16', '169.254.169.254']]);
});

test("no policy passes the node's bounds, and the rule set's ranges agree with the proxy's decisions", () => {
  const cidr = fc
    .tuple(fc.nat(2 ** 32 - 1), fc.nat(32))
    .map(([address, bits]) => `${dotted(address - (address % 2 ** (32 - bits)))}/${bits}`);
  const entries = fc.array(fc.oneof(cidr, fc.constantFrom(...OUT_OF_BOUNDS)), { maxLength: 8 });
  fc.assert(
    fc.property(fc.constantFrom('internet', 'allowlist'), entries, entries, (mode, allow, deny) => {
      const reach = reachOf({ mode, allow, deny });
      const ranges = reach.ranges();
      const edges = [...rangesOf([...allow, ...deny]), ...ranges]
        .flatMap(({ first, last }) => [first - 1, first, last, last + 1])
        .filter((address) => address >= 0 && address < 2 ** 32);
      for (const address of edges) {
        const isListed = ranges.some(({ first, last }) => first <= address && address <= last);
        expect(isListed).toBe(reach.allows(dotted(address)));
      }
      expect(OUT_OF_BOUNDS.filter((address) => reach.allows(address))).toEqual([]);
    }),
    { seed: 1, numRuns: 300 },
  );
});

test('any text is a range in its one spelling, or none', () => {
  const text = fc.string({ unit: fc.constantFrom(...'0125.9/ \n'), maxLength: 18 });
  const nearly = fc.tuple(fc.ipV4(), text).map((parts) => parts.join(''));
  fc.assert(
    fc.property(fc.oneof(text, nearly), (given) => {
      const range = parseCidr(given);
      if (!range) return;
      const bits = 32 - Math.log2(range.last - range.first + 1);
      expect([`${dotted(range.first)}/${bits}`, dotted(range.first)]).toContain(given);
    }),
    { seed: 1, numRuns: 5000 },
  );
});
