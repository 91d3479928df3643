import { execFileSync } from 'node:child_process';
import { accessSync, constants, existsSync } from 'node:fs';
import { delimiter, join, resolve } from 'node:path';
import { checkoutRoot, SetupNeededError } from '@offshoot/assets';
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
