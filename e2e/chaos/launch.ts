import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { notedCgroups, removeCgroups } from './cluster/cgroups';
import type { Report } from './journal';

const NAMESPACES = ['--net', '--mount', '--pid', '--fork', '--kill-child', '--mount-proc'];
/** As PID 1, the shell reaps orphans. */
const INIT = ['sh', '-c', '"$@"; exit $?', 'init'];
/** Debian has nats-server and the disk tools there. */
const SYSTEM_PATH = '/usr/local/sbin:/usr/sbin:/sbin';

export interface Orders {
  scenario: 'faults' | 'outages';
  seed: number;
  faults: number;
}

/** Why this machine cannot have a run, or null if it can. */
export function obstacle(): string | null {
  if (process.getuid?.() !== 0) return 'it needs root, for network namespaces and small disks';
  const probe = ['ip', 'link', 'add', 'one', 'type', 'veth', 'peer', 'name', 'two'];
  const { status, stderr, error } = spawnSync('unshare', [...NAMESPACES, ...probe]);
  if (status === 0) return null;
  return `it needs namespaces and veth links: ${error?.message ?? stderr.toString().trim()}`;
}

/**
 * Has one run, in network, mount and PID namespaces of its own. So it touches none of the machine's
 * routes, and its processes, mounts and loop devices end with it. `logs` are kept unless it passes.
 */
export async function launch(
  orders: Orders,
  signal?: AbortSignal,
): Promise<{ report: Report; logs: string }> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-chaos-'));
  const logs = join(dir, 'logs');
  await mkdir(logs);
  const program = [process.execPath, '--import', 'tsx', 'e2e/chaos/run.ts'];
  const child = spawn(
    'unshare',
    [...NAMESPACES, ...INIT, ...program, dir, JSON.stringify(orders)],
    {
      cwd: checkoutRoot(),
      env: { ...process.env, PATH: `${process.env.PATH}:${SYSTEM_PATH}` },
      // Its own session keeps a terminal's Ctrl-C from it.
      detached: true,
      stdio: ['pipe', 'inherit', 'inherit'],
    },
  );
  signal?.addEventListener('abort', () => child.stdin.end());
  await once(child, 'exit');
  await removeCgroups(notedCgroups(join(dir, 'cgroups')));
  for (const name of ['work', 'cgroups'])
    await rm(join(dir, name), { recursive: true, force: true });

  const text = await readFile(join(logs, 'report.json'), 'utf8').catch((cause: unknown) => {
    throw new Error(`the run was cut short; its logs are in ${logs}`, { cause });
  });
  const report = JSON.parse(text) as Report;
  if (report.violations.length === 0) await rm(dir, { recursive: true });
  return { report, logs };
}
