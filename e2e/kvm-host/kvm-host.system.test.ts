import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { KvmHostTimeout, runInKvmHost } from './kvm-host';

test('a command runs with KVM and ublk, cut off from the network and from our files', async () => {
  const shared = mkdtempSync(join(tmpdir(), "shared it's "));
  onTestFinished(() => rmSync(shared, { recursive: true }));
  const file = join(shared, 'file');
  writeFileSync(file, 'outside\n');
  const script = `sleep 9999 &
    pwd; id -u; echo "$WORDS"; ls /dev/kvm /dev/ublk-control /sys/class/net/
    cat "$1"; echo inside >"$1"; cat "$1"
    head -c 2000000 /dev/zero >/dev/stderr; exit 7`;
  const [stdout, stderr] = [new PassThrough(), new PassThrough()];
  const outputs = Promise.all([text(stdout), text(stderr)]);

  const exitCode = await runInKvmHost({
    argv: ['sh', '-c', script, 'sh', file],
    env: { WORDS: `it's $(text)` },
    share: [shared],
    timeoutMs: 600_000,
    stdout,
    stderr,
  }).finally(() => [stdout.end(), stderr.end()]);

  const [said, complained] = await outputs;
  expect(said.split('\n')).toEqual([
    ...[checkoutRoot(), '0', `it's $(text)`, '/dev/kvm', '/dev/ublk-control'],
    ...['', '/sys/class/net/:', 'lo', 'outside', 'inside', ''],
  ]);
  expect(complained).toHaveLength(2_000_000);
  expect(exitCode).toBe(7);
  expect(readFileSync(file, 'utf8')).toBe('outside\n');
});

test('the deadline ends the machine', async () => {
  const run = runInKvmHost({ argv: ['sleep', 'infinity'], timeoutMs: 1000 });
  await expect(run).rejects.toBeInstanceOf(KvmHostTimeout);
});
