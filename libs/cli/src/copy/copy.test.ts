import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { Readable } from 'node:stream';
import fc from 'fast-check';
import { afterEach, beforeEach, expect, it } from 'vitest';
import { copy } from './copy';
import { LocalTree } from './local-tree';

let dir;
beforeEach(() => (dir = fs.mkdtempSync(`${tmpdir()}/offshoot-copy-`)) && undefined);
afterEach(() => sh('chmod -R u+rwx . && rm -rf "$PWD"'));

const sh = (script) => execFileSync('sh', ['-ec', script], { cwd: dir, encoding: 'utf8' }).trim();
const local = (path) => ({ tree: new LocalTree(), path: `${dir}/${path}` });
const cp = (from, to, options = {}) => copy(local(from), local(to), { warn() {}, ...options });
const names = (path) => sh(`find ${path} | LC_ALL=C sort | xargs`);

it.each([
  ['src/f', 'out/new', 'out out/new out/old'],
  ['src/f', 'out', 'out out/f out/old'],
  ['src/f', 'out/old', 'out out/old'],
  ['src', 'out/new', 'out out/new out/new/f out/old'],
  ['src', 'out/new/', 'out out/new out/new/f out/old'],
  ['src/', 'out', 'out out/old out/src out/src/f'],
  ['src/.', 'out', 'out out/f out/old'],
  ['src/f', 'link/', 'out out/f out/old'],
])('copies %s to %s', async (from, to, result) => {
  sh('mkdir src out; echo new >src/f; touch out/old; ln -s out link');
  await cp(from, to);
  expect(names('out')).toBe(result);
  expect(sh('find out -type f -exec cat {} +')).toBe('new');
});

it.each([
  ['none', 'out', 'there is no'],
  ['src/f', 'none/', 'there is no folder'],
  ['src', 'src/f', 'folder onto the file'],
  ['src/f', 'fifo', 'neither a file nor a folder'],
  ['src/f', 'link', 'is a symbolic link'],
  ['fifo', 'out', 'is not a file'],
])('refuses %s to %s', async (from, to, message) => {
  sh('mkdir src out; touch src/f; mkfifo fifo; ln -s out link');
  await expect(cp(from, to)).rejects.toThrow(message);
  expect(names('out')).toBe('out');
});

it('keeps modes and links, but no setuid bit, and says what it skips', async () => {
  sh(`mkdir -p src/ro; touch src/ro/x src/suid; ln -s /nowhere src/link; mkfifo src/fifo
      chmod 751 src/ro/x; chmod 555 src/ro; chmod 4755 src/suid`);
  const warnings = [];
  const totals = await cp('src', 'out', { warn: (message) => warnings.push(message) });
  expect(sh('stat -c %a out/ro out/ro/x out/suid | xargs; readlink out/link')).toBe(
    '555 751 755\n/nowhere',
  );
  expect(totals).toEqual({ files: 2, folders: 2, links: 1, skipped: 1, bytes: 0 });
  expect(warnings).toEqual([expect.stringContaining('src/fifo')]);
});

/** A source that lists whatever it is told to, as a hostile guest can. */
function fakeGuest(listings, read = () => Readable.from(['evil'])) {
  const tree = {
    stat: async () => ({ name: '../outside', type: 'directory', mode: 0o777 }),
    async *list() {
      for (const entry of listings.shift() ?? []) {
        yield { mode: 0o777, sizeBytes: 4, symlinkTarget: null, ...entry };
      }
    },
    read: async () => read(),
  };
  return { tree, path: '/x/.' };
}

it('keeps the old file, and no partial one, when the source breaks', async () => {
  sh('mkdir out; echo old >out/f');
  async function* broken() {
    yield 'part';
    throw new Error('cut');
  }
  const guest = fakeGuest([[{ name: 'f', type: 'file' }]], () => Readable.from(broken()));
  await expect(copy(guest, local('out'), { warn() {} })).rejects.toThrow('cut');
  expect(sh('ls -A out; cat out/f')).toBe('f\nold');
});

it('writes nothing outside the destination, whatever the guest lists', async () => {
  sh('mkdir -m 700 outside; echo safe >outside/a');
  const view = () => [
    fs.readdirSync(dir).filter((name) => name !== 'out'),
    fs.readdirSync(`${dir}/outside`),
    fs.readFileSync(`${dir}/outside/a`, 'utf8'),
    ['outside', 'outside/a'].map((path) => fs.statSync(`${dir}/${path}`).mode),
  ];
  const before = view();
  const entry = fc.record({
    name: fc.oneof(
      { weight: 12, arbitrary: fc.constantFrom('a', 'b') },
      { weight: 1, arbitrary: fc.constantFrom('..', '.', '', '../outside/a', 'a/a', 'a\0') },
    ),
    type: fc.constantFrom('file', 'directory', 'symlink'),
    symlinkTarget: fc.constantFrom(`${dir}/outside`, `${dir}/outside/a`, `${dir}/outside/b`, '..'),
  });
  const listings = fc.array(fc.array(entry, { maxLength: 5 }), { maxLength: 4 });
  let copied = 0;
  const property = fc.asyncProperty(listings, listings, async (...rounds) => {
    fs.rmSync(`${dir}/out`, { recursive: true, force: true });
    // The second round meets the links that the first one left.
    for (const round of structuredClone(rounds)) {
      const totals = await copy(fakeGuest(round), local('out'), { warn() {} }).catch(() => null);
      copied += totals?.links ?? 0;
    }
    expect(view()).toEqual(before);
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
  expect(copied).toBeGreaterThan(0);
});
