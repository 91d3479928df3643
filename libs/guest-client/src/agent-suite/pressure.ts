import { waitFor } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import { refused, type TestGuest } from './test-guest';

const MIB = 2 ** 20;

export function describePressure(guest: TestGuest): void {
  const kill = (id: string) => guest.client.call('command.signal', { id, signal: 'SIGKILL' });

  describe('under pressure', () => {
    it('keeps the start and the end of endless output, in little memory', async () => {
      const { id } = await guest.start(['yes', '0123456']);
      await guest.read(id, { stdoutOffset: 67 * MIB, until: 'output', maxBytes: 0 });
      const agentKib = /RssAnon:\s+(\d+)/.exec(await guest.cat('/proc/1/status'))?.[1];
      expect(Number(agentKib)).toBeLessThan(16 * 1024);
      await kill(id);

      const head = await guest.read(id, { stdoutOffset: MIB - 8 });
      expect(head.out).toBe('0123456\n');
      const { stdout, out } = await guest.read(id, { stdoutOffset: MIB, maxBytes: 16 });
      expect(stdout.offset).toBeGreaterThan(MIB);
      expect(stdout.total - stdout.offset).toBeGreaterThanOrEqual(64 * MIB);
      expect(out).toBe('0123456\n'.repeat(3).substr(stdout.offset % 8, 16));
    });

    it('blocks a lossless command until its output is read', async () => {
      const { id, exit, stdout } = await guest.run(['head', '-c', '6M', '/dev/zero'], {
        lossless: true,
      });
      expect(exit).toBeNull();
      expect(stdout.total).toBeLessThan(5 * MIB);
      for (let stdoutOffset = 0; stdoutOffset < 6 * MIB;) {
        const { stdout } = await guest.read(id, { stdoutOffset, until: 'output' });
        expect(stdout.offset).toBe(stdoutOffset);
        stdoutOffset += stdout.length;
      }
      expect((await guest.read(id, { maxBytes: 0 })).exitCode).toBe(0);
    });

    it('reports running out of memory, also in a child', async () => {
      const hog = ['tail', '/dev/zero'];
      expect(await guest.run(hog)).toMatchObject({ outcome: 'out_of_memory', signal: 'SIGKILL' });
      const parent = await guest.run(`${hog.join(' ')} || exit 9`);
      expect(parent).toMatchObject({ outcome: 'out_of_memory', exitCode: 9 });
      expect((await guest.run(['false'])).outcome).toBe('exited');
    });

    it('answers during a fork bomb, and can end it', async () => {
      const { id } = await guest.start(['perl', '-e', 'fork while 1']);
      await waitFor(async () => {
        expect(await guest.cat('/sys/fs/cgroup/offshoot/pids.events')).toMatch(/^max [1-9]/);
      });
      await guest.client.call('freeze', {});
      await guest.client.call('hello', {});
      expect(await guest.out(['echo', 'alive'])).toBe('alive\n');
      await kill(id);
      await guest.awaitIdle();
    });

    it('outlives any signal', async () => {
      await guest.out('for signal in {1..64}; do kill -$signal 1; done');
      expect(await guest.out(['echo', 'alive'])).toBe('alive\n');
    });

    it('bounds running commands, and remembers exits after their output', async () => {
      const early = await guest.run(['echo', 'early']);
      // Commands held by a freeze count as running, and cost far less than processes.
      await guest.client.call('freeze', {});
      for (let round = 0; round < 2; round++) {
        const held = await Promise.all(Array.from({ length: 256 }, () => guest.start(['true'])));
        await refused(guest.start(['true']), 'limit_exceeded', /256/);
        for (const { id } of held) await kill(id).then(() => guest.read(id));
      }
      await guest.client.call('hello', {});
      const again = await guest.run(['echo', 'early'], { id: early.id });
      expect(again).toMatchObject({ exit: early.exit, stdout: { offset: 6, length: 0, total: 6 } });
    });
  });
}
