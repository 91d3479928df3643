import { waitFor } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import type { TestGuest } from './test-guest';

/** Asks for a table as iptables-legacy does, with the kernel's helper and IPT_SO_GET_INFO. */
const LEGACY_NAT = `
open HELPER, '/proc/sys/kernel/modprobe'; chomp($helper = <HELPER>);
system $helper, 'ip_tables', '-q' and die 'no ip_tables';
socket S, 2, 3, 255; ($info, $length) = (pack('a84', 'nat'), pack('L', 84));
syscall(55, fileno S, 0, 64, $info, $length) and die $!`;

/** Makes a table with a NAT chain in one netlink batch, and prints the error of each step. */
const NFT_NAT = `
sub attribute { pack 'SSa*x!4', 4 + length $_[1], @_ }
sub message { my ($type, $flags, $family, $body) = @_;
  pack 'LSSLLCCna*', 20 + length $body, $type, $flags, 0, 0, $family, 0, 10, $body }
$table = attribute(1, "t\\0");
$hook = attribute(0x8004, attribute(1, pack 'N', 4) . attribute(2, pack 'N', 100));
socket S, 16, 3, 12;
syswrite S, message(16, 1) . message(0xa00, 0x405, 2, $table) .
  message(0xa03, 0x405, 2, $table . attribute(3, "c\\0") . $hook . attribute(7, "nat\\0")) . message(17, 1);
for (1, 2) { sysread S, $reply, 4096; print unpack 'x16l', $reply }`;

export function describeKernel(guest: TestGuest): void {
  const loaded = async () => (await guest.cat('/proc/modules')).match(/^\w+/gm);

  describe('the kernel', () => {
    it('loads no optional module at boot', async () => {
      expect((await loaded())?.filter((name) => !/virtio|vsock|failover/.test(name))).toEqual([]);
    });

    it('offers overlayfs, FUSE and loop devices', async () => {
      const script = `set -e; mkdir -p /tmp/fs/{low,up,work,all,fuse}; cd /tmp/fs; echo low >low/file
        mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none all; echo up >>all/file
        exec 3<>/dev/fuse; mount -it fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 none fuse
        exec 3>&-; umount -lc /tmp/fs/{all,fuse}
        truncate -s 512 up/file; loop=$(losetup -f --show up/file); head -c 7 $loop; losetup -d $loop`;
      expect(await guest.out(script)).toBe('low\nup\n');
      await guest.out(': <>/dev/fuse <>/dev/net/tun', { user: 'user' });
    });

    it('offers bridges, veth and tun', async () => {
      const input = `link add name br0 type bridge
        link add name left master br0 type veth peer name right
        tuntap add name tun0 mode tun
        link show`;
      const links = await guest.out(['unshare', '--net', 'ip', '-batch', '-'], { input });
      expect(links).toMatch(/left@right: .* master br0 [^]*tun0: /);
    });

    it('offers NAT by iptables and by nftables', async () => {
      const script = `${LEGACY_NAT}; ${NFT_NAT}`;
      expect(await guest.out(['unshare', '--net', 'perl', '-e', script])).toBe('00');
      expect(await loaded()).toEqual(expect.arrayContaining(['iptable_nat', 'nf_conntrack']));
    });

    it('loads a module by name, and has them where modprobe looks', async () => {
      await guest.out(['/proc/1/exe', 'modprobe', 'br_netfilter', 'fuse']);
      expect(await guest.cat('/proc/sys/net/bridge/bridge-nf-call-iptables')).toBe('1\n');
      const { exitCode, err } = await guest.run(['/proc/1/exe', 'modprobe', 'zfs']);
      expect([exitCode, err]).toEqual([1, 'modprobe: this kernel has no module "zfs"\n']);
      const release = (await guest.cat('/proc/sys/kernel/osrelease')).trim();
      expect(await guest.cat(`/lib/modules/${release}/modules.dep`)).toMatch(/^overlay\.ko/m);
    });

    it('limits and freezes a cgroup made at the top, as dockerd makes them', async () => {
      const top = '/sys/fs/cgroup';
      expect(await guest.cat(`${top}/cgroup.controllers`)).toBe('cpuset cpu io memory pids\n');
      expect(await guest.cat(`${top}/memory.max`)).toMatch(/^\d+\n$/);
      const script = `mkdir ${top}/own; echo $$ >${top}/own/cgroup.procs; echo moved; read line`;
      const { id } = await guest.start(script, { stdin: 'open' });
      await guest.awaitOutput(id, 'moved');
      await guest.client.call('freeze', {});
      await waitFor(async () => {
        expect(await guest.cat(`${top}/own/cgroup.events`)).toBe('populated 1\nfrozen 1\n');
      });
      await guest.client.call('hello', {});
      await guest.client.call('command.write', { id, close: true }, { payload: Buffer.from('\n') });
      expect((await guest.read(id)).exitCode).toBe(0);
    });
  });
}
