import { execFile } from 'node:child_process';
import { copyFile, mkdir, mkdtemp, open, rm, writeFile, type FileHandle } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { checkoutRoot, shellWord, type Assets } from '@offshoot/assets';

const MODULES = [
  'virtio_blk',
  'overlay',
  'kvm-amd',
  'ublk_drv',
  'erofs',
  'tun',
  'veth',
  'sch_tbf',
  'nft_chain_nat',
  'nft_connlimit',
  'nft_ct',
  'nft_masq',
  'nft_nat',
  'nft_reject_inet',
];
const SCRATCH_BYTES = 32 * 1024 ** 3;
const TOOL_TIMEOUT_MS = 120_000;

export interface Job {
  argv: string[];
  cwd: string;
  env: Record<string, string>;
  /** Every path that the host shares. Those under /tmp must be lifted onto the scratch disk. */
  shared: string[];
}

export interface BootFiles {
  initramfs: FileHandle;
  scratchDisk: FileHandle;
}

/** Makes one run's initramfs and scratch disk. Both are unlinked, so no crash can leave them. */
export async function makeBootFiles(kernel: Assets['kernel'], job: Job): Promise<BootFiles> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-kvm-host-'));
  try {
    await fillInitramfs(join(dir, 'tree'), kernel, job);
    await tool('sh', ['-c', 'cd tree && find . | busybox cpio -o -H newc >../initramfs'], dir);
    const options = ['-q', '-t', 'ext4', '-O', '^has_journal', '-b', '4096', '-T', 'largefile'];
    await tool('mke2fs', [...options, 'scratch', `${SCRATCH_BYTES / 1024}k`], dir);
    return {
      initramfs: await open(join(dir, 'initramfs'), 'r'),
      scratchDisk: await open(join(dir, 'scratch'), 'r+'),
    };
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

async function fillInitramfs(tree: string, kernel: Assets['kernel'], job: Job): Promise<void> {
  for (const name of ['bin', 'dev', 'modules']) await mkdir(join(tree, name), { recursive: true });
  const scripts = join(checkoutRoot(), 'e2e/kvm-host');
  await tool('install', ['-m', '0755', join(scripts, 'init.sh'), 'init'], tree);
  await copyFile(join(scripts, 'supervise.sh'), join(tree, 'supervise.sh'));
  await writeFile(join(tree, 'job'), jobScript(job));

  // The machine's busybox may be static or not: take it with whatever libraries it needs.
  const copyBusybox = `busybox=$(command -v busybox) && cp "$busybox" bin/ &&
    for library in $(ldd "$busybox" | grep -o '/[^ ]*'); do cp --parents "$library" .; done`;
  await tool('sh', ['-c', copyBusybox], tree);

  const plan = await tool('modprobe', [
    ...['--dirname', dirname(kernel.path), '--set-version', kernel.version],
    ...['--config', '/dev/null', '--show-depends', '--all', ...MODULES],
  ]);
  for (const [index, path] of [...new Set(plan.match(/(?<=^insmod ).*\.ko\.xz/gm))].entries()) {
    const name = `modules/${String(index).padStart(2, '0')}-${basename(path)}`;
    await copyFile(path, join(tree, name));
    await tool('xz', ['--decompress', name], tree);
  }
}

function jobScript({ argv, cwd, env, shared }: Job): string {
  const assignments = Object.entries(env).map(([name, value]) => `${name}=${value}`);
  const underTmp = new Set(shared.flatMap((path) => /^\/tmp\/([^/]+)/.exec(path)?.[1] ?? []));
  // The inner shell keeps `env` from taking a program whose name has `=` for an assignment.
  const command = ['env', '-i', ...assignments, '/bin/sh', '-c', 'exec "$@"', 'kvm-host', ...argv];
  return [
    `checkout=${shellWord(cwd)}`,
    `run_job() { cd "$checkout" && exec ${command.map(shellWord).join(' ')}; }`,
    `shared_under_tmp() { :; ${[...underTmp].map((name) => `printf '%s\\n' ${shellWord(name)};`).join(' ')} }`,
    '',
  ].join('\n');
}

async function tool(program: string, args: string[], cwd?: string): Promise<string> {
  const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
  try {
    return (await promisify(execFile)(program, args, { cwd, env, timeout: TOOL_TIMEOUT_MS }))
      .stdout;
  } catch (cause) {
    const advice = 'run `npm run setup -- --tests`';
    throw new Error(`cannot prepare the KVM host (${advice}): ${(cause as Error).message}`, {
      cause,
    });
  }
}
