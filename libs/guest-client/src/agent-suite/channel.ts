import { randomBytes } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { describe, expect, it } from 'vitest';
import { openTunnel } from '../index';
import { refused, type TestGuest } from './test-guest';

/** Port 7001 echoes once its peer has finished sending. Port 7002, on IPv6 alone, resets. */
const SERVERS = `
import _socket as s
def listen(family, *address):
    server = s.socket(family); server.bind(address); server.listen()
    return server
echo, reset = listen(s.AF_INET, '127.0.0.1', 7001), listen(s.AF_INET6, '::1', 7002)
print('ready', flush=True)
with open(echo._accept()[0], 'rb') as peer, open(peer.fileno(), 'wb', closefd=False) as back:
    back.write(peer.read())
peer = s.socket(fileno=reset._accept()[0])
peer.recv(1)
peer.close()
`;

export function describeChannel(guest: TestGuest): void {
  describe('the channel', () => {
    const append = (key?: string) =>
      guest.client.call(
        'file.write',
        { path: '/tmp/log', append: true },
        { payload: Buffer.from('x'), key },
      );

    it('runs a request once, wherever it or its reply is cut', async () => {
      const cuts = [0, 1, 5, 9, 40, 100];
      for (const bytes of cuts) {
        for (const direction of ['toGuest', 'toHost'] as const) {
          guest.cutAfter(direction, bytes);
          await append();
        }
      }
      expect(await guest.cat('/tmp/log')).toHaveLength(2 * cuts.length);
    });

    it('lets a new host reattach to commands and keys', async () => {
      const { id } = await guest.start(['cat'], { stdin: 'open', input: 'before ' });
      await guest.awaitOutput(id, 'before ');
      const [first, twin] = await Promise.all([append('key'), append('key')]);
      const old = guest.client;
      const stalePoll = refused(guest.read(id), 'closed', /captured/);
      await old.call('ping', {});
      old.close('captured');
      await stalePoll;

      guest.newSession();
      expect([twin, await append('key')]).toEqual([first, first]);
      await guest.client.call(
        'command.write',
        { id, close: true },
        { payload: Buffer.from('after') },
      );
      expect(await guest.read(id, { stdoutOffset: 7 })).toMatchObject({
        out: 'after',
        exitCode: 0,
      });
    });

    it('answers others while file requests hang', async () => {
      const { id } = await guest.start('fsfreeze -f /; echo frozen; read; fsfreeze -u /', {
        stdin: 'open',
      });
      await guest.awaitOutput(id, 'frozen');
      let finished = 0;
      const hung = Array.from({ length: 6 }, (_, n) =>
        guest.put(`/tmp/hung${n}`, '').then(() => finished++),
      );
      await guest.client.call('freeze', {});
      await guest.client.call('hello', {});
      expect(await guest.cat('/proc/version')).toContain('Linux');
      expect(await guest.out(['echo', 'alive'])).toBe('alive\n');
      expect(finished).toBe(0);
      await guest.client.call('command.write', { id, close: true });
      await Promise.all(hung);
      await guest.client.call('sync', {});
    });

    it('tunnels with half-close through cuts, and reports refusals and resets', async () => {
      await refused(openTunnel(guest.client, 7001), 'connection_refused', /7001/);
      const { id } = await guest.start(['python3', '-S', '-c', SERVERS]);
      await guest.awaitOutput(id, 'ready');

      const bytes = randomBytes(1_000_000);
      const echo = await openTunnel(guest.client, 7001);
      guest.cutAfter('toGuest', 300_000);
      guest.cutAfter('toHost', 500_000);
      expect((await buffer(echo.end(bytes))).equals(bytes)).toBe(true);

      const reset = await openTunnel(guest.client, 7002);
      reset.write('more than the server reads');
      await refused(buffer(reset), 'wrong_state', /reset/);
    });
  });
}
