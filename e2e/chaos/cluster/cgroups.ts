import { appendFileSync, rmdirSync } from 'node:fs';
import { waitFor } from '@offshoot/testing';
import { unlessGone } from './shell';

export function noteCgroups(list: string, dirs: string[]): void {
  if (dirs.length > 0) appendFileSync(list, `${dirs.join('\n')}\n`);
}

/** Waits for processes that were just killed to leave them. */
export async function removeCgroups(dirs: string[]): Promise<void> {
  for (const dir of dirs) await waitFor(() => void unlessGone(() => rmdirSync(dir)));
}
