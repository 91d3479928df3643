import { TAP } from '@offshoot/vmm';
import { dotted, GUEST, HOST, LINK_PREFIX, ROUTER, SLOTS, UPLINK } from './addresses';
import type { Reach } from './reach';

/** So that no guest fills the host's table of connections. */
const MAX_CONNECTIONS = 8192;

/** Where this process serves its guests, at the host's address. */
export type ServicePorts = Record<'dnsUdp' | 'dnsTcp' | 'http' | 'https', number>;

/** Replaces a table in one transaction, whether or not it is there. */
const table = (name: string, body: string) =>
  `table inet ${name}\ndelete table inet ${name}\ntable inet ${name} {${body}\n}\n`;

/**
 * For a slot's namespace. Each packet is judged by its address, and not by its connection's past,
 * so a change of policy cuts the connections that it forbids.
 */
export function slotRules(reach: Reach, address: string, ports: ServicePorts): string {
  const elements = reach
    .ranges()
    .map(({ first, last }) =>
      first === last ? dotted(first) : `${dotted(first)}-${dotted(last)}`,
    );
  const toRouter = `iifname "${TAP}" ip daddr ${ROUTER}`;
  const refuse = 'meta l4proto tcp reject with tcp reset; reject with icmpx admin-prohibited';
  return table(
    'slot',
    `
  set allowed {
    type ipv4_addr; flags interval
    ${elements.length > 0 ? `elements = { ${elements.join(', ')} }` : ''}
  }
  chain prerouting {
    type nat hook prerouting priority -100
    ${toRouter} udp dport 53 dnat ip to ${HOST}:${ports.dnsUdp}
    ${toRouter} tcp dport 53 dnat ip to ${HOST}:${ports.dnsTcp}
    ${toRouter} tcp dport 80 dnat ip to ${HOST}:${ports.http}
    ${toRouter} tcp dport 443 dnat ip to ${HOST}:${ports.https}
  }
  chain refuse { ${refuse}; }
  chain outward {
    ct state invalid drop
    ct state new ct count over ${MAX_CONNECTIONS} goto refuse
    ${reach.policy.mode === 'off' ? '' : 'ct status dnat accept'}
    ip daddr @allowed accept
    goto refuse
  }
  chain forward {
    type filter hook forward priority 0; policy drop
    iifname "${TAP}" ip saddr ${GUEST} goto outward
    iifname "${UPLINK}" ct state related accept
    iifname "${UPLINK}" ct state established ct status dnat accept
    iifname "${UPLINK}" ct state established ip saddr @allowed accept
  }
  chain input {
    type filter hook input priority 0; policy drop
    iifname "${TAP}" goto refuse
  }
  chain output {
    type filter hook output priority 0; policy drop
    oifname "${TAP}" accept
  }
  chain postrouting {
    type nat hook postrouting priority 100
    oifname "${UPLINK}" snat ip to ${address}
  }`,
  );
}

const ANY_SLOT = `"${LINK_PREFIX}*"`;

/** For the host. It is the same for every node of a machine, and concerns their links alone. */
export const HOST_RULES = table(
  'offshoot',
  `
  chain input {
    type filter hook input priority -10
    iifname ${ANY_SLOT} ip daddr ${HOST} accept
    iifname ${ANY_SLOT} drop
    iifname != "lo" ip daddr ${HOST} drop
  }
  chain forward {
    type filter hook forward priority -10
    iifname ${ANY_SLOT} oifname ${ANY_SLOT} drop
    iifname ${ANY_SLOT} ct status dnat drop
    oifname ${ANY_SLOT} ct state != { established, related } drop
    iifname ${ANY_SLOT} tcp flags syn tcp option maxseg size set rt mtu
    oifname ${ANY_SLOT} tcp flags syn tcp option maxseg size set rt mtu
  }
  chain postrouting {
    type nat hook postrouting priority 100
    iifname ${ANY_SLOT} ip saddr ${SLOTS} masquerade
  }`,
);
