import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import type { Report } from './journal';

const NAMESPACES = ['--net', '--mount', '--pid', '--fork', '--kill-child', '--mount-proc'];
/** As PID 1, the shell reaps orphans. */
const INIT = ['sh', '-c', '"$@"; exit $?', 'init'];
/** Outside the namespaces, and in no process of ours, so it happens even if the launcher is killed. */
const THEN_CLEAR = `"$@"; touch "$0/cgroups"; xargs -r rmdir <"$0/cgroups" 2>/dev/null
rm -rf "$0/cgroups" "$0/work"`;
/** Debian has nats-server and the disk tools there. */
const SYSTEM_PATH = '/usr/local/sbin:/usr/sbin:/sbin';

export interface Orders {
  scenario: 'faults' | 'outages';
  seed: number;
  faults: number;
  /** The names in `FAULTS` to draw from. */
  kinds: string[];
}

/** Why this machine cannot have a run, or null if it can. */
export function obstacle(): string | null {
  if (process.getuid?.() !== 0) return 'it needs root, for network namespaces and small disks';
  const env = { PATH: `${process.env.PATH}:${SYSTEM_PATH}` };
  const probe = ['ip', 'link', 'add', 'one', 'type', 'veth', 'peer', 'name', 'two'];
  const { status, stderr, error } = spawnSync('unshare', [...NAMESPACES, ...probe], { env });
  if (status === 0) return null;
  return `it needs namespaces and veth links: ${error?.message ?? stderr.toString().trim()}`;
}

/**
 * Has one run, in network, mount and PID namespaces of its own. So it touches none of the machine's
 * routes, and its processes, mounts and loop devices end with it. `logs` are kept unless it passes.
 */
export async function launch(
  orders: Orders,
  { signal, keepLogs = false }: { signal?: AbortSignal; keepLogs?: boolean },
): Promise<{ report: Report; logs: string }> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-chaos-'));
  const logs = join(dir, 'logs');
  await mkdir(logs);
  const program = [process.execPath, '--import', 'tsx', 'e2e/chaos/run.ts'];
  const child = spawn(
    'sh',
    [
      '-c',
      THEN_CLEAR,
      dir,
      'unshare',
      ...NAMESPACES,
      ...INIT,
      ...program,
      dir,
      JSON.stringify(orders),
    ],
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

  const text = await readFile(join(logs, 'report.json'), 'utf8').catch((cause: unknown) => {
    throw new Error(`the run was cut short; its logs are in ${logs}`, { cause });
  });
  const report = JSON.parse(text) as Report;
  if (report.violations.length === 0 && !keepLogs) await rm(dir, { recursive: true });
  return { report, logs };
}
