import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  checkoutRoot,
  fileDigest,
  loadAssets,
  readImageDir,
  releaseBinary,
  run,
} from '@offshoot/assets';
import { flattenLayers } from '@offshoot/block-client';
import { ensureInitramfs } from './initramfs';

const assets = loadAssets();
const dir = mkdtempSync(join(tmpdir(), 'built-assets-'));
afterAll(() => rmSync(dir, { recursive: true }));

test('set-up refuses an unknown option, on stderr', () => {
  const script = join(checkoutRoot(), 'deploy/setup/bootstrap.sh');
  expect(spawnSync('sh', [script, '--test'], { encoding: 'utf8' })).toMatchObject({
    status: 1,
    stdout: '',
    stderr: expect.stringContaining('unknown option --test'),
  });
});

test('the kernel is an uncompressed ELF file', () => {
  expect(readFileSync(assets.kernel.path).toString('latin1', 0, 4)).toBe('\x7fELF');
});

test('the initramfs is reproducible, and lists drivers after what they need', async () => {
  const kernel = { ...assets.kernel, dir: dirname(assets.kernel.path) };
  const agent = releaseBinary('guest-agent');
  const first = await ensureInitramfs(join(dir, 'a'), kernel, agent);
  expect((await ensureInitramfs(join(dir, 'b'), kernel, agent)).digest).toBe(first.digest);
  expect((await ensureInitramfs(join(dir, 'a'), kernel, '/bin/true')).path).not.toBe(first.path);

  const listing = execFileSync('busybox', ['cpio', '-tv', '-F', first.path], { stdio: 'pipe' });
  expect(`${listing}`).toMatch(/^crw------- .* dev\/console\n-rwxr-xr-x .* init$/m);
  expect(`${listing}`).toMatch(/-failover.ko.*-net_failover.ko.*-virtio_net.ko/s);
  expect(`${listing}`).toMatch(/-vsock.ko.*_transport_common.ko.*_transport.ko/s);
});

describe('the base image', () => {
  const disk = join(dir, 'disk.raw');
  const image = readImageDir(assets.baseImage.dir);
  const layer = join(assets.baseImage.dir, image.layers[0].file);
  const inspect = async (request: string) => `${await run('debugfs', ['-R', request, disk])}`;
  beforeAll(async () => {
    await flattenLayers(assets.blockd, [layer], disk);
  });

  test('matches its digests', async () => {
    expect(await fileDigest(layer)).toBe(image.layers[0].digest);
    expect(await fileDigest(`${layer}.sums`)).toBe(image.layers[0].sumsDigest);
  });

  test('is a clean ext4 that leaves a guest nothing to initialise', async () => {
    await run('e2fsck', ['-fn', disk]);
    const layout = `${await run('dumpe2fs', [disk])}`;
    expect(layout).toMatch(/^Block size: +4096$/m);
    const groups = layout.match(/^Group \d+:.*/gm)!;
    expect(groups).toHaveLength(64);
    expect(groups.filter((group) => !group.includes('ITABLE_ZEROED'))).toEqual([]);
  });

  test('has the right owners and setuid bits, whoever built it', async () => {
    expect(await inspect('stat /')).toMatch(/Mode: +0755.*User: +0 +Group: +0 /s);
    expect(await inspect('stat /usr/bin/sudo')).toMatch(/Mode: +04755.*User: +0 +Group: +0 /s);
    expect(await inspect('stat /home/user')).toMatch(/User: +1000 +Group: +1000 /);
    expect(await inspect('stat /etc/shadow')).toMatch(/Mode: +0640.*User: +0 +Group: +42 /s);
    expect(await inspect('stat /etc/hosts')).toMatch(/Mode: +0644.*User: +0 +Group: +0 /s);
  });

  test.each([
    '/usr/bin/bash',
    '/usr/bin/curl',
    '/usr/bin/python',
    '/usr/bin/python3.11',
    '/usr/bin/tput',
    '/usr/lib/git-core/git-daemon',
    '/usr/lib/terminfo/x/xterm-256color',
    '/usr/lib/python3.11/json/__pycache__/decoder.cpython-311.pyc',
  ])('has %s', async (path) => expect(await inspect(`stat ${path}`)).toContain('Inode:'));

  test('says nothing of the machine that built it', async () => {
    expect(await inspect('cat /etc/hostname')).toBe('localhost\n');
    expect(await inspect('stat /etc/resolv.conf')).toMatch(/Size: 0\nFile ACL/);
    expect(await inspect('stat /etc/machine-id')).toMatch(/Size: 0\nFile ACL/);
    expect(await inspect('ls /etc/apt/apt.conf.d')).not.toContain('mmdebstrap');
  });
});
