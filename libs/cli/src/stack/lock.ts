import { openSync } from 'node:fs';
import { lockOrClose } from '@offshoot/durable-fs';
import type { Home } from './home';

/**
 * Takes the right to start and stop a home's processes, or returns null if another process has it.
 * The lock belongs to the returned descriptor.
 */
export function tryLock(home: Home): number | null {
  const fd = openSync(home.path('lock'), 'a', 0o600);
  return lockOrClose(fd, home.dir) ? fd : null;
}
