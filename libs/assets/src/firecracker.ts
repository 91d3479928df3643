import { execFileSync } from 'node:child_process';
import { accessSync, constants, readdirSync, statSync } from 'node:fs';
import { basename, dirname, join, resolve } from 'node:path';

export interface FirecrackerInstall {
  binary: string;
  jailer: string;
  /** Without the leading `v`, as in `1.16.1`. */
  version: string;
}

const RELEASE_NAME = /^firecracker-v\d[\w.-]*-x86_64$/;
const VERSION_TIMEOUT_MS = 30_000;

/**
 * Finds Firecracker and its jailer from the path of the binary or of its folder, under their
 * plain names or those of the official release. Runs both, to learn their version.
 */
export function locateFirecracker(location: string): FirecrackerInstall {
  const path = resolve(location);
  const stats = statSync(path, { throwIfNoEntry: false });
  if (!stats) throw new Error(`${path} does not exist`);
  const binary = stats.isDirectory() ? binaryIn(path) : path;
  const version = firecrackerVersion(binary);

  const names = new Set([basename(binary).replace('firecracker', 'jailer'), 'jailer']);
  names.delete(basename(binary));
  const jailer = [...names]
    .map((name) => join(dirname(binary), name))
    .find((candidate) => statSync(candidate, { throwIfNoEntry: false })?.isFile());
  if (!jailer) throw new Error(`there is no ${[...names].join(' or ')} beside ${binary}`);
  const jailerVersion = versionOf(jailer, 'Jailer');
  if (jailerVersion !== version) {
    throw new Error(`${binary} is v${version}, but ${jailer} is v${jailerVersion}`);
  }
  return { binary, jailer, version };
}

/** Runs a Firecracker binary to learn its version. */
export function firecrackerVersion(binary: string): string {
  return versionOf(binary, 'Firecracker');
}

function binaryIn(dir: string): string {
  const names = readdirSync(dir);
  if (names.includes('firecracker')) return join(dir, 'firecracker');
  const [only, ...others] = names.filter((name) => RELEASE_NAME.test(name));
  if (!only) throw new Error(`${dir} holds no firecracker or firecracker-VERSION-x86_64`);
  if (others.length > 0) throw new Error(`${dir} holds several releases: name one binary`);
  return join(dir, only);
}

function versionOf(program: string, product: 'Firecracker' | 'Jailer'): string {
  try {
    accessSync(program, constants.X_OK);
  } catch (cause) {
    throw new Error(`${program} is not executable`, { cause });
  }
  let output: string;
  try {
    output = execFileSync(program, ['--version'], {
      encoding: 'utf8',
      stdio: ['ignore', 'pipe', 'ignore'],
      timeout: VERSION_TIMEOUT_MS,
    });
  } catch (cause) {
    throw new Error(`${program} is not ${product}: its --version failed`, { cause });
  }
  const version = new RegExp(`^${product} v(\\S+)`).exec(output)?.[1];
  if (!version) throw new Error(`${program} is not ${product}, by its --version`);
  return version;
}
