import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { flattenLayers } from '@offshoot/block-client';
import type { Rig } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import { e2fsprogs } from './disks';
import type { CommandOptions, TestGuest } from './test-guest';

const AGENT = '/proc/1/exe';
/** CAP_DAC_OVERRIDE and CAP_FOWNER, which make a newline in the attribute's value. */
const CAPABILITY = '010000020a000000000000000000000000000000';

const MAKE_TREE = `
mkdir -p /tmp/src/sub /tmp/src/empty; cd /tmp/src
echo data >sub/file; ln sub/file hard; ln -s /nowhere soft; mknod null c 1 3; mkfifo fifo
echo long >sub/$'\\xff\\n'${'n'.repeat(200)}
chown -hR 3000000:7 sub soft; chmod 4750 sub/file; touch -hd @-1.25 sub soft
perl -e 'syscall(188, $p = "hard", $n = "security.capability", $v = pack("H*", "${CAPABILITY}"), 20, 0) and die'`;

/** GNU tar's own account of a tree, which two equal trees share byte for byte. */
const DESCRIBE = `describe() {
  tar -cC $1 --sort=name --xattrs --xattrs-include='*' --numeric-owner \\
    --pax-option=delete=atime,delete=ctime,exthdr.name=pax . | md5sum
}`;

export function describeTools(guest: TestGuest, rig: () => Rig): void {
  const tool = (words: string[], options?: CommandOptions) => guest.run([AGENT, ...words], options);
  const stat = async (path: string) => (await guest.client.call('file.stat', { path })).entry;

  describe('the tools for builds', () => {
    it('copy a tree exactly, and agree with GNU tar', async () => {
      const sums = await guest.out(`set -eo pipefail; ${MAKE_TREE}; ${DESCRIBE}
        mkdir /tmp/theirs
        ${AGENT} pack . | tar -xC /tmp/theirs --xattrs --xattrs-include='*' --warning=none
        tar -c --xattrs --xattrs-include='*' . | ${AGENT} unpack /tmp/new/ours
        describe .; describe /tmp/theirs; describe /tmp/new/ours`);
      expect(sums).toMatch(/^(\w{32} +-\n)\1\1$/);
    });

    it('merge through links to folders, with the owner and mode asked for', async () => {
      await guest.out(`set -eo pipefail; mkdir -p /tmp/merged /tmp/real; cd /tmp/merged
        ln -s /tmp/real sub; ln -s /etc/passwd hard; : >empty; : >kept; ln -s made/below ../dangling
        ${AGENT} pack /tmp/src | ${AGENT} unpack . --owner user --mode 710
        ${AGENT} pack sub/file --as a/b | ${AGENT} unpack /tmp/dangling --owner 5`);
      expect(await stat('/tmp/merged')).toMatchObject({ uid: 0, mode: 0o755 });
      expect(await stat('/tmp/real/file')).toMatchObject({ uid: 1000, gid: 1000, mode: 0o710 });
      expect(await stat('/tmp/made/below/a')).toMatchObject({ uid: 5, gid: 5, mode: 0o755 });
      const types = ['sub', 'hard', 'empty', 'kept'].map((name) => stat(`/tmp/merged/${name}`));
      expect((await Promise.all(types)).map(({ type }) => type).join()).toBe(
        'symlink,file,directory,file',
      );
      expect(await guest.cat('/tmp/made/below/a/b')).toBe('data\n');
      expect(await guest.cat('/etc/passwd')).toMatch(/^root:/);
    });

    it("see the image's own files under the agent's mounts", async () => {
      const packed = async (path: string) => (await tool(['pack', path])).payload;
      const tar = (flag: string, input: Buffer) =>
        execFileSync('tar', [flag], { input }).toString();
      expect(tar('-xO', await packed('/etc/hostname'))).toBe('localhost\n');
      await guest.put('/dev/shm/volatile', 'in memory');
      expect(tar('-xO', await packed('/dev/shm/volatile'))).toBe('in memory');
    });

    it('say what is wrong', async () => {
      const named = async (name: string) =>
        (await tool(['pack', '/etc/passwd', '--as', name])).payload;
      const good = await named('src');
      const cases: [string[], Buffer | string, RegExp][] = [
        [['unpack', '/tmp/bad'], await named('a/../../up'), /has a "\.\."/],
        [['unpack', '/tmp/bad'], good.subarray(0, -1100), /cut short/],
        [['unpack', '/tmp/bad'], 'text'.repeat(200), /not a tar archive/],
        [['unpack', '/tmp'], good, /replacing \/tmp\/src: Directory not empty/],
        [['unpack', '/etc/passwd'], good, /Not a directory/],
        [['unpack', '/tmp/bad', '--owner', 'nemo'], '', /no user "nemo"/],
        [['unpack', '/tmp/bad', '--mode', '9'], '', /not an octal mode/],
        [['pack', '/tmp/missing'], '', /^pack: \/tmp\/missing: No such file/],
        [['pack', '/tmp', '--deep'], '', /no option "--deep"/],
      ];
      for (const [words, input, cause] of cases) {
        const { exitCode, err } = await tool(words, { input });
        expect(err).toMatch(cause);
        expect(exitCode).toBe(1);
      }
      expect(await guest.exists('/tmp/up')).toBe(false);
    });

    it('settle a step, so that its layer is whole and has nothing of the agent', async () => {
      const noisy = await guest.run(`mkdir /run/sshd /dev/shm/left; echo step >/tmp/step
        setsid sleep 1000 & head -c 100000 /dev/zero`);
      expect(await guest.out([AGENT, 'settle'])).toBe('');
      const disk = join(rig().dir, 'settled.raw');
      await flattenLayers(rig().assets.blockd, (await guest.machine.capture()).disk, disk);
      // Neither program replays the journal.
      e2fsprogs('e2fsck', '-fn', disk);
      const inspect = (request: string) => e2fsprogs('debugfs', '-R', request, disk);
      expect(inspect('cat /tmp/step')).toBe('step\n');
      expect(inspect('ls /run')).toContain('sshd');
      expect(inspect('ls /usr/lib')).not.toMatch(/\bmodules\s/);
      expect(inspect('cat /etc/hosts')).toMatch(/^(?![^]*Offshoot)[^]*localhost/);

      await guest.awaitIdle();
      expect((await guest.read(noisy.id)).stdout).toMatchObject({ length: 0, total: 100_000 });
      expect(await guest.exists('/dev/shm/left')).toBe(false);
      expect(await guest.cat('/etc/hosts')).toContain('set by Offshoot');
    });
  });
}
