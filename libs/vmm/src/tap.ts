import { TAP } from './driver';

/** Shell text, for a new network namespace. The user `$uid` can open the tap. */
export const MAKE_TAP = `[ ! -d /proc/sys/net/ipv6 ] || echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
printf 'tuntap add ${TAP} mode tap user %s\\nlink set ${TAP} up\\n' "$uid" | ip -batch -`;
