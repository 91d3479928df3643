import { BlockList, isIPv6 } from 'node:net';

/** IPv4 rules also cover the same addresses mapped into IPv6. */
const FORBIDDEN = new BlockList();
FORBIDDEN.addSubnet('169.254.0.0', 16);
FORBIDDEN.addSubnet('fe80::', 10, 'ipv6');
// Link-local IPv4 again, through NAT64.
FORBIDDEN.addSubnet('64:ff9b::a9fe:0', 112, 'ipv6');
// The metadata services that are not on a link-local address: AWS's, Google's and Alibaba's.
FORBIDDEN.addAddress('fd00:ec2::254', 'ipv6');
FORBIDDEN.addAddress('fd20:ce::254', 'ipv6');
FORBIDDEN.addAddress('100.100.100.200');

/** Whether an IP address is one at which a cloud may hand out the machine's own credentials. */
export function isLinkLocal(address: string): boolean {
  const [bare = ''] = address.split('%');
  return FORBIDDEN.check(bare, isIPv6(bare) ? 'ipv6' : 'ipv4');
}
