import { expect, it } from 'vitest';
import { CommandFailure } from './command';
import { Desktop } from './desktop';

const PNG = Buffer.from('\x89PNG\r\n\x1a\n…', 'latin1');

/** A guest whose X runs once `desktop-start` has. */
function fakeGuest({ isUp = true, stdout = '800 600', stderr = '', picture = PNG } = {}) {
  const [ran, removed] = [[], []];
  const desktop = new Desktop({
    id: 's',
    async exec(argv) {
      ran.push(argv);
      isUp ||= argv[0] === 'desktop-start';
      const result = { outcome: 'exited', exitCode: 0, stdout, stderr } as never;
      if (isUp) return result;
      throw new CommandFailure({ ...result, exitCode: 1, stderr: "scrot: Can't open X display." });
    },
    readFile: async () => picture,
    file: { remove: async ({ path }) => removed.push(path) },
  });
  return { desktop, ran, removed };
}

it('starts X only if it is not running, and removes the picture', async () => {
  const { desktop, ran, removed } = fakeGuest({ isUp: false });
  expect(await desktop.screenshot()).toBe(PNG);
  await desktop.screenshot();
  expect(ran.map(([program]) => program)).toEqual(['scrot', 'desktop-start', 'scrot', 'scrot']);
  expect(removed).toEqual(ran.slice(2).map((argv) => argv.at(-1)));
  await expect(fakeGuest({ picture: Buffer.from('<html>') }).desktop.screenshot()).rejects.toThrow(
    'not a PNG',
  );
});

it('passes text as one word, and names keys as X does', async () => {
  const { desktop, ran } = fakeGuest();
  await desktop.type('--file $(a) "b"');
  await desktop.press('ctrl+Enter');
  await desktop.click({ at: { x: 1, y: 2 }, button: 'right', count: 2 });
  expect(ran.map((argv) => argv.slice(1))).toEqual([
    ['type', '--delay', '12', '--args', '1', '--', '--file $(a) "b"'],
    ['key', 'ctrl+Return+'],
    ['getdisplaygeometry'],
    ['mousemove', '1', '2', 'click', '--repeat', '2', '3'],
  ]);
});

it('types a capital that the keyboard lacks slowly, and with shift', async () => {
  const { desktop, ran } = fakeGuest();
  await desktop.type('');
  await desktop.type('Éa');
  expect(ran.map((argv) => argv.join(' '))).toEqual([
    'xdotool keydown shift type --delay 250 --args 1 -- É keyup shift type --delay 12 --args 1 -- a',
  ]);
});

it('refuses what xdotool would misread or pass over', async () => {
  const { desktop, ran } = fakeGuest({ stderr: "(symbol) No such key name 'Nope'. Ignoring it." });
  await expect(desktop.press('a b')).rejects.toThrow('joined by "+"');
  await expect(desktop.move({ x: -1, y: 0 })).rejects.toThrow('x:');
  await expect(desktop.click({ x: 1, y: 1 } as never)).rejects.toThrow('unknown field "x"');
  expect(ran).toEqual([]);
  await expect(desktop.click({ at: { x: 800, y: 0 } })).rejects.toThrow('which is 800 by 600');
  await expect(desktop.press('Nope')).rejects.toThrow('there is no key "Nope"');
});
