import { existsSync, readFileSync } from 'node:fs';
import { mkdir, rmdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';

const ROOT = '/sys/fs/cgroup';
const PARENT = 'offshoot';
const CONTROLLERS = ['cpu', 'memory', 'pids'] as const;
const REMOVE_DEADLINE_MS = 30_000;

export interface CgroupLimits {
  memoryBytes: number;
  tasks: number;
}

const isUnified = () => existsSync(join(ROOT, 'cgroup.controllers'));

/** On v1 a VM stays inside this process's own group, so that limits set on us cover it too. */
function v1Parent(controller: string): string {
  const own = readFileSync('/proc/self/cgroup', 'utf8')
    .split('\n')
    .map((line) => line.split(':'))
    .find(([, names]) => names?.split(',').includes(controller))?.[2];
  const nested = join(ROOT, controller, own ?? '/');
  return join(existsSync(nested) ? nested : join(ROOT, controller), PARENT);
}

/** The folders of the cgroup called `name`: one on v2, and one for each controller on v1. */
export function cgroupDirs(name: string): string[] {
  if (isUnified()) return [join(ROOT, PARENT, name)];
  return CONTROLLERS.map((controller) => join(v1Parent(controller), name));
}

/** Makes the cgroup with an equal share of CPU, and with these limits. Needs root. */
export async function createCgroup(name: string, limits: CgroupLimits): Promise<void> {
  const unified = isUnified();
  if (unified) {
    await mkdir(join(ROOT, PARENT), { recursive: true });
    const enable = CONTROLLERS.map((controller) => `+${controller}`).join(' ');
    await writeFile(join(ROOT, 'cgroup.subtree_control'), enable);
    await writeFile(join(ROOT, PARENT, 'cgroup.subtree_control'), enable);
  }
  await Promise.all(cgroupDirs(name).map((dir) => mkdir(dir, { recursive: true })));
  const set = (controller: string, file: string, value: number) =>
    writeFile(join(unified ? join(ROOT, PARENT) : v1Parent(controller), name, file), `${value}`);
  await set('memory', unified ? 'memory.max' : 'memory.limit_in_bytes', limits.memoryBytes);
  await set('pids', 'pids.max', limits.tasks);
}

/** `dirs` are a cgroup's folders. `percent` is of one processor. */
export async function limitCgroupCpu(dirs: string[], percent: number | null): Promise<void> {
  const dir = dirs[CONTROLLERS.indexOf('cpu')];
  if (dir === undefined) throw new Error('a limit on CPU needs root');
  // Of each period of 100 ms, which is the kernel's default.
  const quotaUs = percent === null ? null : 1000 * percent;
  if (isUnified()) await writeFile(join(dir, 'cpu.max'), `${quotaUs ?? 'max'}`);
  else await writeFile(join(dir, 'cpu.cfs_quota_us'), `${quotaUs ?? -1}`);
}

/** Removes cgroup folders, waiting for processes that were just killed to leave them. */
export async function removeCgroup(dirs: string[]): Promise<void> {
  const deadline = performance.now() + REMOVE_DEADLINE_MS;
  for (const dir of dirs) {
    for (;;) {
      try {
        await rmdir(dir);
        break;
      } catch (error) {
        const { code } = error as NodeJS.ErrnoException;
        if (code === 'ENOENT') break;
        if (code !== 'EBUSY' || performance.now() > deadline) throw error;
        await sleep(10);
      }
    }
  }
}
