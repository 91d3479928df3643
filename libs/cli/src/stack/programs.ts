import { execFileSync } from 'node:child_process';
import { accessSync, constants, existsSync } from 'node:fs';
import { delimiter, join, resolve } from 'node:path';
import { checkoutRoot, SetupNeededError, type Environment } from '@offshoot/assets';
import { scaled } from '../time-scale';

/** Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH. */
const SYSTEM_FOLDERS = ['/usr/local/sbin', '/usr/local/bin', '/usr/sbin', '/usr/bin'];
const VERSION_TIMEOUT_MS = 30_000;

export type Server = 'nats-server' | 'redis-server';

function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch {
    // The next folder may have it.
    return false;
  }
}

export function findServer(name: Server): string {
  const folders = [...(process.env.PATH ?? '').split(delimiter), ...SYSTEM_FOLDERS];
  const path = folders
    .filter(Boolean)
    .map((folder) => resolve(folder, name))
    .find(isExecutable);
  if (!path) throw new SetupNeededError(`${name} is not installed`);
  return path;
}

export function serverVersion(path: string): [major: number, minor: number, patch: number] {
  const output = execFileSync(path, ['--version'], {
    encoding: 'utf8',
    timeout: scaled(VERSION_TIMEOUT_MS),
  });
  const match = /(\d+)\.(\d+)\.(\d+)/.exec(output);
  if (!match) throw new Error(`${path} --version gives no version`);
  return [Number(match[1]), Number(match[2]), Number(match[3])];
}

/** The bundle that the build made of the CLI or a service. */
export function findBundle(name: string): string {
  const path = join(checkoutRoot(), 'dist', `${name}.js`);
  if (!existsSync(path)) throw new SetupNeededError(`${path} is missing`);
  return path;
}

/** A service's bundle, or the script that `OFFSHOOT_PROGRAM_IMAGE_CACHE`, say, puts in its place. */
export function findService(name: string, env: Environment): string {
  const variable = `OFFSHOOT_PROGRAM_${name.toUpperCase().replaceAll('-', '_')}`;
  const substitute = env[variable]?.trim();
  if (!substitute) return findBundle(name);
  if (!existsSync(substitute)) throw new Error(`${variable} names ${substitute}, which is missing`);
  return resolve(substitute);
}
