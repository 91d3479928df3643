import { spawnSync } from 'node:child_process';
import { closeSync, openSync } from 'node:fs';
import type { Home } from './home';

const HELD_ELSEWHERE = 75;

/**
 * Takes the right to start and stop a home's processes, or returns null if another process has it.
 * The lock belongs to the returned descriptor, so the kernel frees it however its holder ends.
 * Node has no flock(2): flock(1) locks the open file that it shares with us.
 */
export function tryLock(home: Home): number | null {
  const fd = openSync(home.path('lock'), 'a', 0o600);
  const { status, error, stderr } = spawnSync('flock', ['-n', '-E', `${HELD_ELSEWHERE}`, '3'], {
    stdio: ['ignore', 'ignore', 'pipe', fd],
    env: { PATH: `${process.env.PATH ?? ''}:/usr/bin:/bin` },
    encoding: 'utf8',
  });
  if (status === 0) return fd;
  closeSync(fd);
  if (status === HELD_ELSEWHERE) return null;
  throw new Error(`cannot lock ${home.dir}: ${error?.message ?? stderr.trim()}`);
}
