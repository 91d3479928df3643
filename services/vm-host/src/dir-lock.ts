import { openSync } from 'node:fs';
import { lockOrClose } from '@offshoot/durable-fs';
import { UnusableError } from '@offshoot/service';

/** A predecessor that was just killed may not have closed its files yet. */
const WAIT_SECONDS = 3;

/** Claims a folder for the life of this process. A second vm-host would take the first one's guests. */
export function lockDir(dir: string): void {
  if (!lockOrClose(openSync(dir, 'r'), dir, WAIT_SECONDS)) {
    throw new UnusableError(`another vm-host is using ${dir}`);
  }
}
