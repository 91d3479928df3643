import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { cacheDir } from '@offshoot/assets';
import { makeImage, makeLayer, writeLayout } from '@offshoot/test-images';

const RECIPE = join(import.meta.dirname, 'docker-root.sh');
const BUILD_TIMEOUT_MS = 3600_000;

/** Writes an OCI layout of Debian with Docker, and returns the source to pull. */
export function writeDockerImage(dir: string): string {
  const layer = makeLayer(readFileSync(ensureRoot()), 'plain');
  const config = { Env: ['PATH=/usr/sbin:/usr/bin'], WorkingDir: '/work' };
  return writeLayout(dir, { docker: makeImage({ layers: [layer], config }) });
}

/** The root filesystem is assembled once for each recipe. */
function ensureRoot(): string {
  const key = createHash('sha256').update(readFileSync(RECIPE)).digest('hex').slice(0, 16);
  const path = join(cacheDir(), 'workloads', `docker-${key}.tar`);
  if (existsSync(path)) return path;
  const partial = `${path}.${process.pid}`;
  mkdirSync(dirname(path), { recursive: true });
  try {
    // In a user namespace, mmdebstrap may be unable to enter the checkout.
    execFileSync('sh', [RECIPE, partial], {
      cwd: '/',
      stdio: 'inherit',
      timeout: BUILD_TIMEOUT_MS,
    });
    renameSync(partial, path);
  } finally {
    rmSync(partial, { force: true });
  }
  return path;
}
