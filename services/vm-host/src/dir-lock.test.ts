import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { lockDir } from './dir-lock';

test('a locked folder is refused, also to a process in other namespaces', () => {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-lock-'));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const apart = ['--unshare-net', '--unshare-pid', '--bind', '/', '/'];
  const tryApart = () => spawnSync('bwrap', [...apart, 'flock', '-n', '-E', '75', dir, 'true']);
  expect(tryApart().status).toBe(0);
  lockDir(dir);
  expect(tryApart().status).toBe(75);
  expect(() => lockDir(dir)).toThrow(`another vm-host is using ${dir}`);
});
