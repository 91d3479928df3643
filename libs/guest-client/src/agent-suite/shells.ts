import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { refused, type TestGuest } from './test-guest';

/** What holds under bash and under a plain sh alike. */
function itKeepsState(guest: TestGuest, shell: string): void {
  const run = (what: string | string[]) => guest.run(what, { shell });
  const out = (what: string | string[]) => guest.out(what, { shell });

  it('keeps the directory and exports, and takes argv literally', async () => {
    await out(['cd', '/tmp']);
    await out(['export', 'A=b c $HOME\n"', 'GONE=1']);
    await out('unset GONE LOGNAME; local_only=1');
    const script = 'printf "%s|" "$PWD" "$A" ${GONE-no} ${LOGNAME-no} ${local_only-no} $#';
    expect(await out(script)).toBe('/tmp|b c $HOME\n"|no|no|no|0|');
  });

  it('keeps them however a command fails', async () => {
    expect((await run('export N=1; false')).exitCode).toBe(1);
    expect((await run('export N=${N}2; exit 7')).exitCode).toBe(7);
    expect((await run('set -eu; export N=${N}3; false; echo unreached')).out).toBe('');
    expect(await out('trap "echo bye" EXIT; export N=${N}4')).toBe('bye\n');
    expect((await run('if then')).exitCode).toBe(2);
    expect(await out('echo $N')).toBe('1234\n');
  });

  it('keeps them after a timeout', async () => {
    const script = 'cd /usr; export T=set; echo waiting; sleep 1000; echo unreached';
    for (let timeoutMs = 500, seen = ''; seen !== 'waiting\n'; timeoutMs *= 2) {
      const result = await guest.run(script, { shell, timeoutMs });
      expect(result).toMatchObject({ outcome: 'timeout', err: '' });
      seen = result.out;
    }
    expect(await out('echo $PWD $T')).toBe('/usr set\n');
  });
}

export function describeShells(guest: TestGuest): void {
  describe('named shells', () => {
    itKeepsState(guest, 'bash');

    it('runs the commands of one shell in turn, and of others at once', async () => {
      const shell = 'turns';
      const first = await guest.start('read -r A; export A', { shell, stdin: 'open' });
      const second = await guest.start('echo $A', { shell });
      expect(second.pid).toBeNull();
      expect(await guest.out('echo ${A-none}', { shell: 'other', user: 'user' })).toBe('none\n');
      await guest.client.call('command.write', { id: first.id }, { payload: Buffer.from('hi\n') });
      expect((await guest.read(second.id)).out).toBe('hi\n');
    });

    it('refuses once to run in a directory that has gone', async () => {
      const options = { shell: 'other', user: 'user' };
      await guest.out('mkdir gone; cd gone', options);
      await guest.client.call('file.remove', { path: '/home/user/gone', recursive: false });
      await refused(guest.run(['pwd'], options), 'invalid_argument', /gone does not exist/);
      expect(await guest.out(['pwd'], options)).toBe('/home/user\n');
    });

    it('lists and closes shells, ending their commands', async () => {
      const { shells } = await guest.client.call('shell.list', {});
      expect(shells).toContainEqual({ name: 'bash', cwd: '/usr' });
      const running = await guest.start(['sleep', '1000'], { shell: 'bash' });
      const queued = await guest.start(['true'], { shell: 'bash' });
      await guest.client.call('shell.close', { name: 'bash' });
      for (const { id } of [running, queued]) expect((await guest.read(id)).signal).toBe('SIGKILL');
      await refused(guest.client.call('shell.close', { name: 'bash' }), 'not_found');
      expect(await guest.out('echo $PWD $T', { shell: 'bash' })).toBe('/root\n');
    });

    describe('in an image without bash', () => {
      const move = (from: string, to: string) => guest.client.call('file.move', { from, to });
      beforeAll(() => move('/bin/bash', '/bin/bash.away'));
      afterAll(() => move('/bin/bash.away', '/bin/bash'));
      itKeepsState(guest, 'sh');
    });
  });
}
