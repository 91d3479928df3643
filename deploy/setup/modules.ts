import { copyFile, mkdir, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { run } from '@offshoot/assets';
import type { CpioEntry } from './cpio';
import type { Kernel } from './kernel';

/** By the folder that holds them. The agent loads `vsock` only where that is its channel. */
const AT_BOOT = {
  modules: 'virtio_mmio virtio_blk virtio_net virtio_balloon',
  'modules/vsock': 'vmw_vsock_virtio_transport',
};

/** Each of these costs every guest its compressed size in memory, used or not. */
const ON_DEMAND = `
  overlay loop squashfs binfmt_misc
  bridge br_netfilter veth tun dummy macvlan ipvlan vxlan xfrm_user
  tcp_diag udp_diag unix_diag sch_htb sch_ingress sch_netem sch_tbf cls_u32
  nf_conntrack_netlink nf_log_syslog
  nft_chain_nat nft_compat nft_ct nft_fib_inet nft_hash nft_limit nft_log nft_masq nft_nat
  nft_numgen nft_redir nft_reject_inet nft_reject_ipv4 nft_reject_ipv6
  iptable_filter iptable_mangle iptable_nat iptable_raw ipt_REJECT
  ip6table_filter ip6table_mangle ip6table_nat ip6table_raw ip6t_REJECT
  xt_CHECKSUM xt_CT xt_LOG xt_MASQUERADE xt_REDIRECT xt_TCPMSS xt_addrtype xt_comment xt_connmark
  xt_conntrack xt_iprange xt_limit xt_mark xt_multiport xt_nat xt_owner xt_physdev xt_recent
  xt_set xt_state xt_statistic xt_tcpudp ip_set_hash_ip ip_set_hash_net`;

/** The agent reads the text forms, and an image's own modprobe the binary ones. */
const LISTS = ['alias', 'alias.bin', 'builtin', 'builtin.bin', 'dep', 'dep.bin', 'softdep'];

/** The drivers that the agent loads at boot, in name order. */
export async function bootModules(kernel: Kernel, scratchFile: string): Promise<CpioEntry[]> {
  const entries: CpioEntry[] = [];
  for (const [folder, names] of Object.entries(AT_BOOT)) {
    entries.push({ type: 'directory', name: folder });
    for (const [index, path] of (await withDependencies(kernel, names)).entries()) {
      const plain = path.endsWith('.xz') ? await run('xz', ['-dc', path]) : await readFile(path);
      await writeFile(scratchFile, plain);
      // Checking a module's type information and its signature, which goes with it, is most of
      // the time that loading takes. apt has checked the package that it came in.
      await run('objcopy', ['--remove-section=.BTF', scratchFile]);
      const name = `${String(index).padStart(2, '0')}-${basename(path, '.xz')}`;
      entries.push(file(`${folder}/${name}`, await readFile(scratchFile)));
    }
  }
  await rm(scratchFile);
  return entries;
}

/** The modules that a guest may load later, as they are shipped, with depmod's lists of them. */
export async function onDemandModules(kernel: Kernel, scratch: string): Promise<CpioEntry[]> {
  const [from, to] = [kernel.dir, scratch].map((root) =>
    join(root, 'lib/modules', kernel.version),
  ) as [string, string];
  await mkdir(to, { recursive: true });
  const inputs = ['builtin', 'builtin.modinfo', 'order'].map((end) => join(from, `modules.${end}`));
  for (const path of [...(await withDependencies(kernel, ON_DEMAND)), ...inputs]) {
    await copyFile(path, join(to, basename(path)));
  }
  await run('depmod', ['--config', '/dev/null', '--basedir', scratch, kernel.version]);
  const names = (await readdir(to))
    .filter((name) => name.includes('.ko') || LISTS.some((end) => name === `modules.${end}`))
    .sort();
  const files = await Promise.all(
    names.map(async (name) => file(`on-demand/${name}`, await readFile(join(to, name)))),
  );
  await rm(scratch, { recursive: true });
  return [{ type: 'directory', name: 'on-demand' }, ...files];
}

function file(name: string, content: Buffer): CpioEntry {
  return { type: 'file', name, permissions: 0o644, content };
}

async function withDependencies(kernel: Kernel, names: string): Promise<string[]> {
  const plan = await run('modprobe', [
    ...['--dirname', kernel.dir, '--set-version', kernel.version, '--config', '/dev/null'],
    ...['--show-depends', '--all', ...names.trim().split(/\s+/)],
  ]);
  // Each module follows those that it needs, so keeping first mentions keeps that order.
  return [...new Set(plan.toString().match(/(?<=^insmod ).*\.ko(\.xz)?/gm))];
}
