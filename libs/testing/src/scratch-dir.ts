import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** An empty folder. Pass Vitest's `onTestFinished`, which removes it. */
export function scratchDir(onFinished: (cleanUp: () => void) => void): string {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-test-'));
  onFinished(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}
