import { readFile, writeFile } from 'node:fs/promises';
import { HOST, LINK_PREFIX } from './addresses';
import { HOST_RULES } from './rule-sets';
import { run } from './run';

const FORWARDING = '/proc/sys/net/ipv4/ip_forward';
const ANY_SLOT = `${LINK_PREFIX}+`;
/** Docker and ufw drop what they do not know. What our own table drops stays dropped. */
const EXCEPTIONS = [
  ['FORWARD', '-i', ANY_SLOT, '-j', 'ACCEPT'],
  ['FORWARD', '-o', ANY_SLOT, '-j', 'ACCEPT'],
  ['INPUT', '-i', ANY_SLOT, '-j', 'ACCEPT'],
];

async function exemptFromIptables(): Promise<void> {
  // Without iptables there is nothing to be exempt from.
  const rules = await run(['iptables', '-w', '-S']).catch(() => '');
  if (!/-j (DROP|REJECT)|^-P \w+ DROP/m.test(rules)) return;
  for (const rule of EXCEPTIONS) {
    if (!rules.includes(`-A ${rule.join(' ')}\n`)) await run(['iptables', '-w', '-I', ...rule]);
  }
}

/**
 * Has the host route for slots. Safe to repeat, which mends what a reload of its firewall undid. It is
 * never taken back, since other nodes of the machine may depend on it.
 */
export async function prepareHost(): Promise<void> {
  await run(['nft', 'list', 'table', 'inet', 'offshoot']).catch(() => installRules());
  await exemptFromIptables();
  await run(['ip', 'address', 'replace', `${HOST}/32`, 'dev', 'lo', 'scope', 'host']);
  if ((await readFile(FORWARDING, 'utf8')).trim() !== '1') await writeFile(FORWARDING, '1');
}

/** Replaces those of an earlier release. */
export const installRules = () => run(['nft', '-f', '-'], HOST_RULES);
