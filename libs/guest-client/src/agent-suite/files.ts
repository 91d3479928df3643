import { createHash, randomBytes } from 'node:crypto';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { describe, expect, it } from 'vitest';
import { readFileStream, writeFileStream, type GuestClient } from '../index';
import { PATIENCE_MS, refused, type TestGuest } from './test-guest';

export function describeFiles(guest: TestGuest): void {
  const call: GuestClient['call'] = (...args) => guest.client.call(...args);

  async function listAll(path: string, depth: number, limit: number): Promise<string[][]> {
    const pages: string[][] = [];
    let after: string | undefined;
    do {
      const { entries, next } = await call('file.list', { path, depth, limit, after });
      expect(JSON.stringify(entries).length).toBeLessThan(400_000);
      pages.push(entries.map((entry) => entry.path.slice(path.length + 1)));
      after = next ?? undefined;
    } while (after);
    return pages;
  }

  describe('files', () => {
    it('writes for a user, who owns the new parents too', async () => {
      const { entry } = await guest.put('~/a/b/note', 'hello', { user: 'user', mode: 0o666 });
      const owned = { uid: 1000, owner: 'user', group: 'user', symlinkTarget: null };
      expect(entry).toMatchObject({ ...owned, name: 'note', type: 'file', mode: 0o666 });
      const parent = await call('file.stat', { path: 'a', user: 'user' });
      expect(parent.entry).toMatchObject({ ...owned, path: '/home/user/a', type: 'directory' });
      await guest.put(entry.path, 'J', { truncate: false });
      const appended = await guest.put(entry.path, '!', { truncate: false, append: true });
      expect(appended.entry).toMatchObject({ ...owned, sizeBytes: 6 });
      const part = await call('file.read', { path: entry.path, offset: 0, length: 5 });
      expect([part.payload.toString(), part.eof, part.sizeBytes]).toEqual(['Jello', false, 6]);
      expect((await call('file.read', { path: entry.path, offset: 1, length: 5 })).eof).toBe(true);
    });

    it('refuses what is not a regular file, and says what it is', async () => {
      await guest.out(['mkfifo', '/tmp/fifo']);
      const kinds = { '/tmp': /directory/, '/tmp/fifo': /FIFO/, '/dev/zero': /device/ };
      for (const [path, kind] of Object.entries(kinds)) {
        await refused(guest.cat(path), 'invalid_argument', kind);
        await refused(guest.put(path, 'x'), 'invalid_argument', kind);
      }
      await refused(guest.cat('/absent'), 'not_found', /absent/);
      await refused(guest.cat('/a\0b'), 'invalid_argument');
      await refused(guest.put('/etc/passwd/x', ''), 'invalid_argument', /not a directory/);
      await refused(guest.put('x', '', { user: 'ghost' }), 'invalid_argument', /ghost/);
    });

    it('makes, links, changes and removes entries', async () => {
      const made = await call('file.mkdir', { path: '/tmp/m/n', mode: 0o700 });
      expect(made).toMatchObject({ created: true, entry: { mode: 0o700 } });
      expect((await call('file.mkdir', { path: '/tmp/m/n' })).created).toBe(false);
      const link = await call('file.symlink', { path: '/tmp/link', target: 'm/n' });
      expect(link.entry).toMatchObject({ type: 'symlink', symlinkTarget: 'm/n' });
      const change = { mode: 0o2750, uid: 5, gid: 6, modifiedMs: 1234567 };
      await call('file.change', { path: '/tmp/m/n', ...change });
      const { entry } = await call('file.stat', { path: '/tmp/link', follow: true });
      expect(entry).toMatchObject({ ...change, type: 'directory' });

      const remove = (path: string, recursive = true) => call('file.remove', { path, recursive });
      await remove('/tmp/link');
      await refused(remove('/tmp/m', false), 'invalid_argument', /not empty/);
      for (const slip of ['', '.', '/tmp/m/n/..']) await refused(remove(slip), 'invalid_argument');
      await remove('/tmp/m');
      await refused(remove('/tmp/m'), 'not_found');
    });

    it('keeps user attributes, also in a move across filesystems', async () => {
      const { entry } = await guest.put('/tmp/from/d/f', 'data', { user: 'user', mode: 0o4750 });
      await call('file.symlink', { path: '/tmp/from/l', target: 'd/f' });
      const { path } = entry;
      await call('file.xattrs', { path, set: { 'user.a': 'é', 'user.b': 'x' } });
      await call('file.xattrs', { path, set: { 'user.b': null, 'user.c': null } });
      await refused(call('file.xattrs', { path, set: { 'trusted.a': '' } }), 'invalid_argument');

      await call('file.move', { from: '/tmp/from', to: '/dev/shm/new/to' });
      expect(await guest.exists('/tmp/from')).toBe(false);
      expect(await guest.cat('/dev/shm/new/to/l')).toBe('data');
      const moved = { path: '/dev/shm/new/to/d/f' };
      const attributes = { 'user.a': 'é' };
      expect((await call('file.stat', moved)).entry).toEqual({ ...entry, ...moved, attributes });
      const link = await call('file.stat', { path: '/dev/shm/new/to/l' });
      expect(link.entry.resolved).toEqual({ ...moved, type: 'file' });
      expect((await call('file.xattrs', moved)).xattrs).toEqual(attributes);
      await refused(call('file.move', { from: '/tmp/from', to: '/tmp/x/y' }), 'not_found');
    });

    it('lists depth first in pages, past names that are not UTF-8', async () => {
      await guest.out(
        `mkdir -p /tmp/t/a/b/c; cd /tmp/t; : >a.x >a/z >$'\\xfe' >$'\\xff'; ln -s a l`,
      );
      const tree = ['a', 'a/b', 'a/z', 'a.x', 'l', '\ufffd', '\ufffd'];
      for (const limit of [1, 2, 100])
        expect((await listAll('/tmp/t', 2, limit)).flat()).toEqual(tree);
      await refused(listAll('/tmp/t/a.x', 1, 1), 'invalid_argument');
      await refused(listAll('/absent', 1, 1), 'not_found');
    });

    it('splits a large listing by size', async () => {
      await guest.out(`mkdir /dev/shm/big; cd /dev/shm/big; touch ${'n'.repeat(240)}{1000..1699}`);
      const pages = await listAll('/dev/shm/big', 1, 100_000);
      expect([pages.length, new Set(pages.flat()).size]).toEqual([2, 700]);
    });

    it('streams a file both ways, through cuts in the channel', async () => {
      const [path, bytes] = ['/tmp/streamed', randomBytes(3_000_001)];
      guest.cutAfter('toGuest', 1_200_000);
      await pipeline(Readable.from([bytes]), writeFileStream(guest.client, { path }));
      const digest = createHash('md5').update(bytes).digest('hex');
      expect(await guest.out(['md5sum', path])).toContain(digest);
      guest.cutAfter('toHost', 700_000);
      const back = await buffer(readFileStream(guest.client, { path, offset: 7 }));
      expect(back.equals(bytes.subarray(7))).toBe(true);
      await pipeline(Readable.from([]), writeFileStream(guest.client, { path }));
      expect(await guest.cat(path)).toBe('');
    });

    it('reports changes in a tree, new directories included', async () => {
      const id = 'tree';
      let offset = 0;
      async function expectEvents(...wanted: string[]): Promise<void> {
        const seen: string[] = [];
        while (!wanted.every((event) => seen.includes(event))) {
          const { events, next, dropped } = await call('watch.read', {
            id,
            offset,
            waitMs: PATIENCE_MS,
          });
          expect([dropped, next > offset]).toEqual([false, true]);
          seen.push(...events.map(({ type, path }) => `${type} ${path.replace('/tmp/t/', '')}`));
          offset = next;
        }
      }
      await refused(call('watch.start', { id, path: '/absent', recursive: true }), 'not_found');
      await call('watch.start', { id, path: '/tmp/t', recursive: true });
      await guest.put('/tmp/t/new/deep/f', '');
      await expectEvents('create new', 'create new/deep', 'create new/deep/f');
      await call('file.move', { from: '/tmp/t/a', to: '/tmp/t/moved' });
      await expectEvents('rename a', 'create moved', 'create moved/z');
      await guest.put('/tmp/t/moved/z', 'x', { mode: 0o600 });
      await call('file.remove', { path: '/tmp/t/moved/z', recursive: false });
      await expectEvents('write moved/z', 'chmod moved/z', 'remove moved/z');

      const waiting = refused(call('watch.read', { id, offset, waitMs: PATIENCE_MS }), 'not_found');
      await call('watch.stop', { id });
      await waiting;
    });
  });
}
