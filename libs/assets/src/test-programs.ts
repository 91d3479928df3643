import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { cacheDir } from './folders';

/** Where set-up keeps a program that only tests need, and that no system package has. */
export const testProgramDir = (name: string): string => join(cacheDir(), 'test-programs', name);

/** The copy in the cache, else one on PATH. An ordinary user's PATH lacks /usr/sbin. */
export function findProgram(name: string): string | undefined {
  return [testProgramDir(name), ...(process.env.PATH ?? '').split(delimiter), '/usr/sbin']
    .map((dir) => join(dir, name))
    .find((path) => existsSync(path));
}
