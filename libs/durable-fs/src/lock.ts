import { spawnSync } from 'node:child_process';
import { closeSync } from 'node:fs';

const HELD_ELSEWHERE = 75;

/**
 * Locks an open file or folder against every process of the machine, whatever its namespaces, or
 * else closes it. The lock belongs to the descriptor, so the kernel frees it however its holder
 * ends. Node has no flock(2): flock(1) locks the open file that it shares with us.
 */
export function lockOrClose(fd: number, name: string, waitSeconds = 0): boolean {
  const args = ['-w', `${waitSeconds}`, '-E', `${HELD_ELSEWHERE}`, '3'];
  const { status, error, stderr } = spawnSync('flock', args, {
    stdio: ['ignore', 'ignore', 'pipe', fd],
    env: { PATH: `${process.env.PATH ?? ''}:/usr/bin:/bin` },
    encoding: 'utf8',
  });
  if (status === 0) return true;
  closeSync(fd);
  if (status === HELD_ELSEWHERE) return false;
  throw new Error(`cannot lock ${name}: ${error?.message ?? stderr.trim()}`);
}
