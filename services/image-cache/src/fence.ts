import { lookup } from 'node:dns';
import { BlockList, isIP, isIPv6, type LookupFunction } from 'node:net';
import { networkInterfaces } from 'node:os';
import { DEFAULT_PROJECT, OffshootError } from '@offshoot/contracts';

const NOT_PUBLIC = [
  ...['0.0.0.0/8', '10.0.0.0/8', '100.64.0.0/10', '127.0.0.0/8', '169.254.0.0/16', '172.16.0.0/12'],
  ...['192.0.0.0/24', '192.168.0.0/16', '198.18.0.0/15', '224.0.0.0/3', '168.63.129.16'],
];

const familyOf = (address: string) => (isIPv6(address) ? 'ipv6' : 'ipv4');

function listOf(ranges: string[]): BlockList {
  const list = new BlockList();
  for (const [address = '', bits] of ranges.map((range) => range.split('/'))) {
    list.addSubnet(address, Number(bits ?? (isIPv6(address) ? 128 : 32)), familyOf(address));
  }
  return list;
}

const GLOBAL_IPV6 = listOf(['2000::/3']);

export const fencedOff = (host: string) =>
  new OffshootError(
    'permission_denied',
    `${host} has a private address, which only the project ${DEFAULT_PROJECT} may fetch from unless OFFSHOOT_NETWORK_ALLOW has it`,
  );

/** Keeps the pulls and the ADDs of all projects but the operator's own to where their guests could go. */
export class Fence {
  private readonly opened: BlockList;
  private readonly closed: BlockList;
  private readonly notPublic: BlockList;

  constructor({ opened, closed }: { opened: string[]; closed: string[] }) {
    const own = Object.values(networkInterfaces()).flatMap((addresses) => addresses ?? []);
    [this.opened, this.closed] = [listOf(opened), listOf(closed)];
    this.notPublic = listOf([...NOT_PUBLIC, ...own.map(({ address }) => address)]);
  }

  /** Undefined for the project that it does not hold back. */
  around(project: string): Fence | undefined {
    return project === DEFAULT_PROJECT ? undefined : this;
  }

  allows(address: string): boolean {
    const has = (list: BlockList) => list.check(address, familyOf(address));
    if (has(this.closed)) return false;
    return has(this.opened) || (!has(this.notPublic) && (!isIPv6(address) || has(GLOBAL_IPV6)));
  }

  /** For a host that is an address, which no `lookup` sees. */
  require({ hostname }: URL): void {
    const bare = hostname.replace(/^\[|\]$/g, '');
    if (isIP(bare) !== 0 && !this.allows(bare)) throw fencedOff(hostname);
  }

  /** Checks the very addresses that are then connected to. */
  readonly lookup: LookupFunction = (host, options, answer) =>
    lookup(host, { ...options, all: true }, (error, found) => {
      const [first, ...rest] = error ? [] : found.filter(({ address }) => this.allows(address));
      if (!first) answer(error ?? fencedOff(host), []);
      else if (options.all) answer(null, [first, ...rest]);
      else answer(null, first.address, first.family);
    });
}
