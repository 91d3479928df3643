import { execFileSync } from 'node:child_process';
import { copyFile, mkdir, symlink, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Rig } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { makeDisk } from './disks';
import { identity, refused, TestGuest } from './test-guest';

const GIB = 2 ** 30;
/** As overlaybd's tools format a disk: with no journal and no checksums. */
const OVERLAYBD_FORMAT = ['-b4096', '-G1', '-O', '^has_journal,^metadata_csum,sparse_super2'];

const FILES = {
  'etc/passwd': 'app:x:100:101::/srv:/bin/false\n',
  'etc/group': 'app:x:101:\nstaff:x:50:app\nweb:x:33:\n',
  'conf/hostname': 'of-the-image\n',
  'var/run/sshd/kept': 'kept\n',
};
const LINKS = {
  run: 'var/run',
  'etc/hosts': '/missing/folder/hosts',
  'etc/hostname': '../conf/hostname',
  'etc/resolv.conf': '../run/resolve/resolv.conf',
  'etc/machine-id': 'machine-id',
  'opt/tools/sh': 'busybox',
};

async function makeTree(root: string): Promise<void> {
  const place = async (name: string) => {
    await mkdir(dirname(join(root, name)), { recursive: true });
    return join(root, name);
  };
  for (const [name, text] of Object.entries(FILES)) await writeFile(await place(name), text);
  for (const [name, target] of Object.entries(LINKS)) await symlink(target, await place(name));
  const busybox = execFileSync('sh', ['-c', 'command -v busybox'], { encoding: 'utf8' }).trim();
  await copyFile(busybox, await place('opt/tools/busybox'));
}

export function describeOddImage(rig: () => Rig, shape: { vcpus: number; memoryMib: number }) {
  describe('the agent in an image with nothing in its usual place', () => {
    const guest = new TestGuest();
    const env = { PATH: '/opt/tools' };
    let image: Awaited<ReturnType<typeof makeDisk>>;

    beforeAll(async () => {
      const root = join(rig().dir, 'odd');
      await makeTree(root);
      image = await makeDisk(rig(), 64 * GIB, ...OVERLAYBD_FORMAT, '-d', root);
      guest.attach(await rig().boot({ shape, ...image }));
      await guest.client.call('hello', { identity: identity('odd', { env, cwd: '/run/app/dir' }) });
    });
    afterAll(() => rig().endGuests());

    it('follows its links, keeps its /run, and adds what it lacks', async () => {
      const script = `busybox cat /etc/hostname /etc/resolv.conf /run/sshd/kept
        busybox stat -c '%n %a %u' /tmp "$(pwd -P)"; busybox hostname -i`;
      expect(await guest.out(script, { user: '1000' })).toBe(
        'odd\nnameserver 192.0.0.1\nkept\n/tmp 1777 0\n/var/run/app/dir 755 0\n127.0.1.1\n',
      );
      expect(await guest.cat('/missing/folder/hosts')).toMatch(/^127.0.0.1\tlocalhost /);
    });

    it('takes a user in every form that Docker does', async () => {
      for (const [user, ids] of [
        ['1000', '1000 0 /'],
        ['1000:1000', '1000 1000 /'],
        ['app', '100 101 50 /srv'],
        ['100', '100 101 50 /srv'],
        ['app:web', '100 33 /srv'],
        ['7:staff', '7 50 /'],
      ]) {
        const script = 'echo $(busybox id -u) $(busybox id -G) $HOME';
        expect(await guest.out(script, { user })).toBe(`${ids}\n`);
      }
      await refused(guest.run(['sh'], { user: 'app:none' }), 'invalid_argument', /no group "none"/);
    });

    it('settles with no journal', async () => {
      expect(await guest.out(['/proc/1/exe', 'settle'])).toBe('');
    });

    it('fails to boot on a disk that its filesystem cannot grow to fill', async () => {
      await expect(rig().boot({ shape, ...image, diskBytes: 65 * GIB })).rejects.toThrow(
        /cannot grow from 65536 MiB to the disk's 66560 MiB: it has the feature sparse_super2/,
      );
    });
  });
}
