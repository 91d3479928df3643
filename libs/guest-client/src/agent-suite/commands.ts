import { createHash, randomBytes } from 'node:crypto';
import { waitFor } from '@offshoot/testing';
import { describe, expect, it } from 'vitest';
import type { Params } from '../index';
import { PATIENCE_MS, refused, type TestGuest } from './test-guest';

export function describeCommands(guest: TestGuest): void {
  const write = (text: string | Buffer, params: Params<'command.write'>) =>
    guest.client.call('command.write', params, { payload: Buffer.from(text) });
  const signal = (id: string, signal: string, tree?: boolean) =>
    guest.client.call('command.signal', { id, signal, tree });

  describe('commands', () => {
    it('reports both streams and the exit in one round trip', async () => {
      expect(await guest.run('echo out; echo error >&2; exit 3')).toMatchObject({
        out: 'out\n',
        err: 'error\n',
        stderr: { offset: 0, length: 6, total: 6 },
        exit: { outcome: 'exited', exitCode: 3, signal: null },
      });
    });

    it('starts a process with nothing of the agent', async () => {
      const status = await guest.out(['cat', '/proc/self/status', '/proc/self/oom_score_adj']);
      expect(status).toMatch(/SigBlk:\t0+\nSigIgn:\t0+\n[^]*\n0\n$/);
      expect(await guest.out(['ls', '/proc/self/fd'])).toBe('0\n1\n2\n3\n');
    });

    it('runs as a user, with groups, home and streams of their own', async () => {
      await guest.put('/etc/group', 'extra:x:4242:user\n', { append: true, truncate: false });
      const script = 'echo $HOME $USER $LOGNAME $PWD $(id -G) >/dev/stdout';
      expect(await guest.out(script, { user: 'user' })).toMatch(
        /^\/home\/user user user \/home\/user 1000 .*4242\n$/,
      );
      expect(await guest.out(['id', '-gn'], { user: '1000:extra' })).toBe('extra\n');
      expect(await guest.out(['pwd'], { user: '777', cwd: 'usr' })).toBe('/usr\n');
    });

    it('reports a program that cannot run as a shell would', async () => {
      await guest.put('/tmp/bin/plain', '');
      await guest.put('/tmp/bin/orphan', '#!/absent\n', { mode: 0o755 });
      const run = (name: string) => guest.run([name], { env: { PATH: '/absent:/tmp/bin' } });
      expect(await run('ls')).toMatchObject({ exitCode: 127, err: 'ls: command not found\n' });
      expect(await run('plain')).toMatchObject({
        exitCode: 126,
        err: 'plain: Permission denied\n',
      });
      expect((await run('orphan')).err).toContain('interpreter');
    });

    it('refuses bad requests, and leaves their id free', async () => {
      const id = 'refused';
      await refused(guest.start(['true'], { id, user: 'ghost' }), 'invalid_argument', /ghost/);
      await refused(guest.start(['true'], { id, cwd: '/absent' }), 'invalid_argument', /absent/);
      await refused(guest.start(['true'], { id, user: 'user', cwd: '/root' }), 'permission_denied');
      await refused(guest.start([]), 'invalid_argument', /argv/);
      await refused(guest.start(['a\0']), 'invalid_argument', /NUL/);
      await refused(guest.start(['\ud800']), 'invalid_argument');
      await refused(guest.start(['true'], { script: 'true' }), 'invalid_argument', /exactly one/);
      await refused(guest.start(['true'], { env: { 'A=': '' } }), 'invalid_argument', /A=/);
      await refused(guest.start('#'.repeat(2 ** 17)), 'limit_exceeded', /128 KiB/);
      await refused(guest.read('unknown'), 'not_found');
      expect((await guest.run(['true'], { id })).exitCode).toBe(0);
    });

    it('runs an id once', async () => {
      const run = () => guest.run('echo ran | tee -a /tmp/once', { id: 'once' });
      const results = [...(await Promise.all([run(), run()])), await run()];
      expect(results.map(({ out }) => out)).toEqual(['ran\n', 'ran\n', 'ran\n']);
      expect(await guest.cat('/tmp/once')).toBe('ran\n');
      await refused(guest.run('other', { id: 'once' }), 'invalid_argument', /other arguments/);
    });

    it('returns while a background child lives on and writes', async () => {
      const child = 'read </tmp/go; head -c 300000 /dev/zero && : >/tmp/wrote; sleep 1000';
      const ended = await guest.run(`mkfifo /tmp/go; (${child}) & echo started`);
      expect(ended).toMatchObject({ exitCode: 0, out: 'started\n' });
      await guest.out('echo >/tmp/go');
      await waitFor(async () => expect(await guest.exists('/tmp/wrote')).toBe(true));
      expect((await guest.read(ended.id)).stdout.total).toBe(8);
      await signal(ended.id, 'SIGKILL');
      await guest.awaitIdle();
      await waitFor(async () => expect(await guest.cat('/proc/1/task/1/children')).toBe(''));
    });

    it('kills the whole tree at the timeout, and keeps the output', async () => {
      const script = 'trap "" TERM; setsid sleep 1000 & echo partial; wait';
      for (let timeoutMs = 500, out = ''; out !== 'partial\n'; timeoutMs *= 2) {
        const result = await guest.run(script, { timeoutMs });
        expect(result).toMatchObject({ outcome: 'timeout', exitCode: null, signal: 'SIGKILL' });
        expect(result.durationMs).toBeGreaterThanOrEqual(timeoutMs);
        out = result.out;
      }
      await guest.awaitIdle();
    });

    it('signals the tree, or the main process alone', async () => {
      const script =
        'trap "echo caught" USR1; (echo ready; exec sleep 1000) & while :; do wait; done';
      const { id } = await guest.start(script);
      await guest.awaitOutput(id, 'ready');
      await refused(signal(id, 'SIGNOPE'), 'invalid_argument');
      await signal(id, 'SIGUSR1', false);
      await guest.awaitOutput(id, 'caught');
      await signal(id, 'SIGTERM');
      expect(await guest.read(id)).toMatchObject({ outcome: 'signalled', signal: 'SIGTERM' });
      await guest.awaitIdle();
    });

    it('takes input by offset', async () => {
      const { id } = await guest.start(['cat'], { stdin: 'open', input: 'ab' });
      expect(await write('bcd', { id, offset: 1 })).toMatchObject({ offset: 4, accepted: 3 });
      await refused(write('x', { id, offset: 5 }), 'invalid_argument', /gap/);
      await write('e', { id, close: true });
      expect((await guest.read(id)).out).toBe('abcde');
      expect((await write('cd', { id, offset: 2 })).offset).toBe(5);
      await refused(write('late', { id }), 'wrong_state');
    });

    it('holds input back until the command reads it', async () => {
      const { id } = await guest.start('mkfifo /tmp/read; read </tmp/read; md5sum', {
        stdin: 'open',
      });
      const bytes = randomBytes(1_500_000);
      await write(bytes.subarray(0, 1e6), { id });
      const { offset } = await write(bytes.subarray(1e6), { id, offset: 1e6, close: true });
      expect(offset).toBeLessThan(bytes.length);
      const rest = write(bytes.subarray(offset), { id, offset, close: true, waitMs: PATIENCE_MS });
      await waitFor(async () => expect(await guest.exists('/tmp/read')).toBe(true));
      await guest.out('echo >/tmp/read');
      expect((await rest).offset).toBe(bytes.length);
      expect((await guest.read(id)).out).toContain(createHash('md5').update(bytes).digest('hex'));
    });

    it('gives a terminal that resizes and takes keys', async () => {
      const options = { pty: { cols: 80, rows: 24 }, stdin: 'open', user: 'user' } as const;
      // bash ignores an interrupt that its last child outlived, so another program waits for it.
      const nap = `exec perl -le 'print "napping"; sleep'`;
      const script = `stty size >$(tty); read; stty size >&2; ${nap}`;
      const { id } = await guest.start(script, options);
      await guest.awaitOutput(id, '24 80\r\n');
      await guest.client.call('command.resize', { id, cols: 100, rows: 30 });
      await write('\n', { id });
      await guest.awaitOutput(id, '30 100\r\nnapping');
      await write('\x03', { id });
      expect(await guest.read(id)).toMatchObject({ signal: 'SIGINT', err: '' });
      expect(await guest.out(['wc', '-c'], { pty: options.pty, input: 'abc' })).toBe('abc3\r\n');
      const resize = guest.client.call('command.resize', { id: 'once', cols: 1, rows: 1 });
      await refused(resize, 'wrong_state', /terminal/);
    });

    it('lists running commands first', async () => {
      const options = { tag: 'nap', env: { A: 'b' }, user: '1000' };
      const { id, pid } = await guest.start(['sleep', '1000'], options);
      await guest.out(['true', 'x'.repeat(100_000)]);
      const { commands } = await guest.client.call('command.list', {});
      const running = { id, pid, argv: ['sleep', '1000'], cwd: '/home/user', exit: null };
      expect(commands[0]).toMatchObject({ ...options, ...running, user: 'user', clipped: false });
      expect(commands[1]).toMatchObject({ argv: ['true'], clipped: true, exit: { exitCode: 0 } });
      await signal(id, 'SIGKILL');
    });
  });
}
