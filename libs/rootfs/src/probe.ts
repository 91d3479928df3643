import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ending, killConfined, spawnConfined } from './confined';

const TIMEOUT_MS = 30_000;

/** The version in what `mke2fs -V` said. Throws if there is none, or if it is too old. */
export function usableVersion(output: string): string {
  const [, version, major, minor] = /^mke2fs ((\d+)\.(\d+)\S*)/m.exec(output) ?? [];
  if (!version) throw new Error(`mke2fs does not run in bubblewrap: ${output.split('\n')[0]}`);
  if (Number(major) > 1 || Number(minor) >= 47) return version;
  throw new Error(`e2fsprogs ${version} is older than 1.47`);
}

/** Starts a tool as a conversion does, and returns e2fsprogs' version. Throws what is amiss. */
export async function probeTools(): Promise<string> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-probe-'));
  try {
    const child = spawnConfined(dir, ['mke2fs', '-V'], {});
    let output = '';
    child.stderr.on('data', (text: Buffer) => (output = (output + text.toString()).slice(0, 2000)));
    const timer = setTimeout(() => killConfined(child), TIMEOUT_MS);
    const failure = await ending(child);
    clearTimeout(timer);
    return usableVersion(output || (failure ?? ''));
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}
