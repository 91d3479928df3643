import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, isAbsolute, join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';

export type Environment = Readonly<Record<string, string | undefined>>;

/** The folder with the root package.json, whether this code runs from source, from dist/ or from a package. */
export function checkoutRoot(): string {
  const start = dirname(fileURLToPath(import.meta.url));
  for (let dir = start; dir !== dirname(dir); dir = dirname(dir)) {
    if (existsSync(join(dir, 'package.json')) && existsSync(join(dir, 'Cargo.toml'))) return dir;
  }
  throw new Error(`${start} is not inside an Offshoot checkout`);
}

/** Names the build that a package holds. */
export const PACKAGE_STAMP = 'dist/package.stamp';

/** Whether this is an installed package: it has no source, and its folder may be read-only. */
export const isPackage = (): boolean =>
  existsSync(join(checkoutRoot(), PACKAGE_STAMP)) && !existsSync(join(checkoutRoot(), 'libs'));

export const setupCommand = (): string => (isPackage() ? 'offshoot setup' : 'npm run setup');

/** Where `cargo build --release` leaves one of the checkout's programs. */
export function releaseBinary(name: 'blockd' | 'guest-agent'): string {
  return join(checkoutRoot(), 'target/x86_64-unknown-linux-gnu/release', name);
}

/** The checkout's release build of blockd. It may not have been built yet. */
export function blockdBinary(): string {
  return releaseBinary('blockd');
}

/** Downloads and built images, shared by all stacks. Always absolute. */
export function cacheDir(env: Environment = process.env): string {
  return userFolder(env, env.OFFSHOOT_CACHE, env.XDG_CACHE_HOME, '.cache');
}

/** Where a cache keeps the layers of built-in templates. */
export const layersDirIn = (cache: string) => join(cache, 'templates');

/** One stack's state. Always absolute. */
export function homeDir(env: Environment = process.env): string {
  return userFolder(env, env.OFFSHOOT_HOME, env.XDG_STATE_HOME, '.local/state');
}

function userFolder(
  env: Environment,
  chosen: string | undefined,
  xdg: string | undefined,
  underHome: string,
): string {
  if (chosen) return resolve(chosen);
  // The XDG specification calls a relative value invalid, and says to ignore it.
  if (xdg && isAbsolute(xdg)) return join(xdg, 'offshoot');
  return resolve(env.HOME || homedir(), underHome, 'offshoot');
}
