import { buffer } from 'node:stream/consumers';
import type { Guest, SavedGuest } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import { openTunnel } from '../index';
import { TestGuest } from './test-guest';

/** Accepts one connection, then sends it the command's input. */
const RELAY = `
socket S, 2, 1, 0; bind S, pack 'SnC4x8', 2, 7000, 127, 0, 0, 1; listen S, 1;
syswrite STDOUT, 'ready '; accept C, S;
while (sysread STDIN, $_, 99) { syswrite STDOUT, $_; syswrite C, $_ }`;

export function describeCaptures(guest: TestGuest, restore: (saved: SavedGuest) => Promise<Guest>) {
  describe('a capture', () => {
    it('interrupts no poll or tunnel, and the clone goes its own way', async () => {
      const { id } = await guest.start(['perl', '-e', RELAY], { stdin: 'open' });
      await guest.awaitOutput(id, 'ready');
      await guest.out(['export', 'KEPT=yes'], { shell: 'captured' });
      const tunnelled = buffer(await openTunnel(guest.client, 7000));
      const polled = guest.read(id);

      const clone = new TestGuest().attach(await restore(await guest.machine.capture()));
      const finish = ({ client }: TestGuest, text: string) =>
        client.call('command.write', { id, close: true }, { payload: Buffer.from(text) });
      await Promise.all([finish(guest, 'parent'), finish(clone, 'clone')]);
      expect((await polled).out).toBe('ready parent');
      expect((await tunnelled).toString()).toBe('parent');
      expect(await clone.read(id, { stdoutOffset: 6 })).toMatchObject({
        out: 'clone',
        exitCode: 0,
      });
      expect(await clone.out('echo $KEPT $SANDBOX', { shell: 'captured' })).toBe('yes\n');
      for (const path of ['/proc/sys/kernel/random/uuid', '/etc/machine-id', '/etc/hosts']) {
        expect(await clone.cat(path)).not.toBe(await guest.cat(path));
      }
      await clone.machine.vm.destroy();
    });
  });
}
