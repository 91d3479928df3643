import { existsSync } from 'node:fs';
import { OPEN_NETWORK } from '@offshoot/contracts';
import { HOST } from './addresses';
import { Reach } from './reach';
import { HOST_RULES, slotRules } from './rule-sets';
import { run } from './run';

const TRIAL = `set -e; nft -f -; ip link add one type veth peer name two; ip tuntap add three mode tap
echo 1 >/proc/sys/net/ipv4/ip_forward`;

/** Why guests can have no network here, or null if they can. It tries in a namespace of its own. */
export async function networkObstacle(): Promise<string | null> {
  if (process.getuid?.() !== 0) return 'that needs root';
  if (!existsSync('/dev/net/tun')) return 'there is no /dev/net/tun';
  const reach = new Reach(OPEN_NETWORK, { opened: [], closed: [] });
  const rules = HOST_RULES + slotRules(reach, HOST, { dnsUdp: 1, dnsTcp: 1, http: 1, https: 1 });
  try {
    await run(['nft', '--version']);
    await run(['unshare', '--net', 'sh', '-c', TRIAL], rules);
    return null;
  } catch (error) {
    return (error as Error).message.replace(/^unshare/, 'a trial in a network namespace');
  }
}
