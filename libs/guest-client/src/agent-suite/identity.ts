import { waitFor } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import { AGENT_PROTOCOL } from '../index';
import { identity, refused, type TestGuest } from './test-guest';

export function describeIdentity(guest: TestGuest): void {
  describe('boot and identity', () => {
    it('mounts what programs expect', async () => {
      const mounts = await guest.cat('/proc/mounts');
      expect(mounts).toMatch(/^\/dev\/vd. \/ ext4 rw,noatime,discard/m);
      for (const path of ['/proc', '/sys', '/dev', '/dev/pts', '/dev/shm']) {
        expect(mounts).toContain(` ${path} `);
      }
      expect(mounts).toContain(' /sys/fs/cgroup cgroup2 ');
      expect(mounts).not.toMatch(/ \/(tmp|run) /);
    });

    it('sets the clock and the names', async () => {
      await guest.out(['date', '--set=@1000']);
      const given = identity('first');
      const before = Math.floor(Date.now() / 1000);
      const { protocol, bootId } = await guest.client.call('hello', { identity: given });
      expect(protocol).toBe(AGENT_PROTOCOL);
      expect(Number(await guest.out(['date', '+%s']))).toBeGreaterThanOrEqual(before);
      const files = ['/proc/sys/kernel/hostname', '/etc/hostname', '/etc/machine-id'];
      expect(await guest.out(['cat', ...files, '/proc/sys/kernel/random/boot_id'])).toBe(
        `first\nfirst\n${given.machineId}\n${bootId}\n`,
      );
      expect(await guest.out(['sudo', 'id', '-u'], { user: 'user' })).toBe('0\n');
      expect((await guest.client.call('hello', { identity: given })).bootId).toBe(bootId);
      expect((await guest.client.call('hello', {})).bootId).toBe(bootId);
    });

    it('gives a clone its own names and defaults, and keeps edits to /etc/hosts', async () => {
      await guest.out(['sed', '-i', '1i 127.0.0.9 db', '/etc/hosts']);
      const { bootId } = await guest.client.call('hello', {});
      const clone = identity('clone', { user: 'user', cwd: '/var', env: { A: 'a', B: 'b' } });
      expect((await guest.client.call('hello', { identity: clone })).bootId).not.toBe(bootId);
      const script = 'echo $USER $PWD $A $B $SANDBOX; getent hosts db clone first';
      expect((await guest.run(script, { env: { B: 'own' } })).out).toMatch(
        /^user \/var a own\n127.0.0.9 +db\n127.0.1.1 +clone\n$/,
      );
      const stored = ['cat', '/dev/.offshoot/env.json'];
      expect(JSON.parse(await guest.out(stored, { user: 'root' }))).toEqual({ A: 'a', B: 'b' });
      await guest.client.call('hello', { identity: identity('main') });
    });

    it('refuses a bad identity whole', async () => {
      for (const bad of [{ hostname: 'a\nb' }, { machineId: 'abc' }, { entropyHex: 'zz' }]) {
        const call = guest.client.call('hello', { identity: identity('bad', bad) });
        await refused(call, 'invalid_argument', new RegExp(Object.keys(bad).join()));
      }
      expect(await guest.cat('/etc/hostname')).toBe('main\n');
    });

    it('runs no user code between freeze and hello', async () => {
      const echo = await guest.start(['cat'], { stdin: 'open' });
      await guest.client.call('freeze', {});
      await waitFor(async () => {
        expect(await guest.cat('/sys/fs/cgroup/offshoot/cgroup.events')).toContain('frozen 1');
      });
      await guest.client.call(
        'command.write',
        { id: echo.id, close: true },
        { payload: Buffer.from('x') },
      );
      const held = await guest.start(['printenv', 'SANDBOX'], { waitMs: 200 });
      const cancelled = await guest.start(['touch', '/tmp/cancelled']);
      expect(held).toMatchObject({ pid: null, exit: null });
      expect(await guest.read(echo.id, { waitMs: 0 })).toMatchObject({ out: '', exit: null });
      await guest.client.call('command.signal', { id: cancelled.id, signal: 'SIGTERM' });
      expect(await guest.read(cancelled.id)).toMatchObject({ pid: null, signal: 'SIGTERM' });

      await guest.client.call('hello', { identity: identity('thawed') });
      expect((await guest.read(held.id)).out).toBe('thawed\n');
      expect((await guest.read(echo.id)).out).toBe('x');
      expect(await guest.exists('/tmp/cancelled')).toBe(false);
    });
  });
}
