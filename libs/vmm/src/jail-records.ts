import { readFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';

/** The leader of a jail's process group. Ids are reused, so its start time must match too. */
export interface Leader {
  pid: number;
  startTime: string | undefined;
}

/** A jail that a crash cut short may lack any of its records, and a process may be gone. */
export const readIfPresent = (path: string) => readFile(path, 'utf8').catch(() => '');

/** The fields of /proc/PID/stat from the state on. The name before them may hold anything. */
const fieldsOf = (stat: string) => stat.slice(stat.lastIndexOf(')') + 2).split(' ');
const START_TIME = 19;

/** What a jail's folder says of it. The warden reads the same files. */
export async function readRecords(dir: string): Promise<{ leader?: Leader; cgroups: string[] }> {
  const thisBoot = (await readFile('/proc/sys/kernel/random/boot_id', 'utf8')).trim();
  const [boot, stat = ''] = (await readIfPresent(join(dir, 'process'))).split('\n');
  const pid = Number.parseInt(stat, 10);
  const startTime = fieldsOf(stat)[START_TIME];
  return {
    leader: boot === thisBoot && pid > 1 ? { pid, startTime } : undefined,
    cgroups: (await readIfPresent(join(dir, 'cgroups'))).split('\n').filter(Boolean),
  };
}

function stateOf({ pid, startTime }: Leader): string | undefined {
  try {
    const fields = fieldsOf(readFileSync(`/proc/${pid}/stat`, 'utf8'));
    return fields[START_TIME] === startTime ? fields[0] : undefined;
  } catch {
    // There is no such process.
    return undefined;
  }
}

/** True of a leader that has ended but is not reaped, whose group may live on. */
export const exists = (leader: Leader) => stateOf(leader) !== undefined;
export const isRunning = (leader: Leader) => (stateOf(leader) ?? 'Z') !== 'Z';
