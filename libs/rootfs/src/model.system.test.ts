import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { blockdBinary } from '@offshoot/assets';
import { Blockd } from '@offshoot/block-client';
import { tarOf } from '@offshoot/test-images';
import fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { TestDisk } from './test-disk';

class Refused extends Error {}

const TYPES = { file: 'regular', dir: 'directory', symlink: 'symlink', fifo: 'FIFO' };
const implied = () => ({ type: 'directory', mode: 0o755, uid: 0, content: '', xattrs: {} });

/** A flat map of paths, each with the layer that last wrote it. Hard links share a `file`. */
class Model {
  paths = new Map<string, { file: any; layer: number }>();
  layer = 0;

  resolve(path: string, hops = 0): string {
    if (hops > 40) throw new Refused();
    const names = path.split('/').filter(Boolean);
    const done: string[] = [];
    for (const [index, name] of names.entries()) {
      if (name === '..') {
        done.pop();
        continue;
      }
      const file = this.paths.get([...done, name].join('/'))?.file;
      if (file?.type === 'symlink') {
        const start = file.content.startsWith('/') ? [] : done;
        const next = [...start, file.content, ...names.slice(index + 1)];
        return this.resolve(next.join('/'), hops + 1);
      }
      done.push(name);
    }
    return done.join('/');
  }

  drop(prefix: string, exact: string | null, olderThan: number) {
    for (const [path, { layer }] of this.paths) {
      if ((path === exact || path.startsWith(prefix)) && layer < olderThan) this.paths.delete(path);
    }
  }

  apply({ path, type, data, target, mode, uid, xattrs }) {
    const names = path.split('/');
    const name = names.pop();
    let prefix = '';
    for (const part of this.resolve(names.join('/')).split('/').filter(Boolean)) {
      const file = this.paths.get(prefix + part)?.file ?? implied();
      if (file.type !== 'directory') throw new Refused();
      this.paths.set(prefix + part, { file, layer: this.layer });
      prefix += `${part}/`;
    }
    if (name === '.wh..wh..opq') return this.drop(prefix, null, this.layer);
    const place = prefix + name.replace('.wh.', '');
    if (name.startsWith('.wh.')) return this.drop(`${place}/`, place, this.layer);
    let file: any = { type: TYPES[type], mode, uid, content: data ?? target ?? '', xattrs };
    if (type === 'link') {
      const [, folder, last] = /^(.*?)([^/]*)$/s.exec(target)!;
      file = this.paths.get(`${this.resolve(folder)}/${last}`.replace(/^\//, ''))?.file;
      if (!file || file.type === 'directory') throw new Refused();
    }
    const merges = type === 'dir' && this.paths.get(place)?.file.type === 'directory';
    if (!merges) this.drop(`${place}/`, place, Infinity);
    this.paths.set(place, { file, layer: this.layer });
  }

  /** Applies the entries that are valid, and returns them. */
  applyLayer(entries: any[]) {
    this.layer++;
    return entries.filter((entry) => {
      const before = new Map(this.paths);
      try {
        // A link to a path that exists is far more telling than a random one.
        if (entry.type === 'link')
          entry.target = [...before.keys()][entry.pick % before.size] ?? 'a';
        this.apply(entry);
        return true;
      } catch (error) {
        if (!(error instanceof Refused)) throw error;
        this.paths = before;
        return false;
      }
    });
  }
}

const name = fc.constantFrom('a', 'b', 'c', 'd "\n');
const folder = fc.array(name, { maxLength: 2 }).map((names) => names.map((n) => `${n}/`).join(''));
const path = fc.tuple(folder, name).map((parts) => parts.join(''));
const typed = (type: string, rest = {}) =>
  fc.record({
    type: fc.constant(type),
    path,
    mode: fc.nat(0o7777),
    uid: fc.constantFrom(0, 1000, 100_000),
    xattrs: fc.constantFrom({}, {}, { 'trusted.a': 'small' }, { 'trusted.b': 'large'.repeat(99) }),
    ...rest,
  });
// The last has more extents than its inode holds.
const piece = fc.constantFrom('', 'x', 'y'.repeat(9000), `z${'\0'.repeat(8191)}`.repeat(6));
const data = fc.tuple(piece, fc.nat(9)).map(([text, salt]) => text && text + salt);
const entry = fc.oneof(
  { weight: 5, arbitrary: typed('file', { data }) },
  { weight: 3, arbitrary: typed('dir') },
  { weight: 3, arbitrary: typed('link', { pick: fc.nat(99) }) },
  typed('fifo'),
  typed('symlink', {
    mode: fc.constant(0o777),
    target: fc
      .tuple(fc.constantFrom('', '/', '../', '../'.repeat(25)), path)
      .map((p) => p.join('')),
  }),
  typed('file', { path: fc.tuple(folder, name).map(([dir, last]) => `${dir}.wh.${last}`) }),
  typed('file', { path: folder.map((dir) => `${dir}.wh..wh..opq`) }),
);
const stacks = fc.array(fc.array(entry, { minLength: 5, maxLength: 40, size: 'max' }), {
  minLength: 2,
  maxLength: 5,
});

/** Each path's file, with the first path of its hard links in place of an inode's number. */
function summary(files: [string, any][], identity: (file: any) => unknown) {
  files.sort(([a], [b]) => (a < b ? -1 : 1));
  return files.map(([path, file]) => {
    const { type, mode, uid, content, xattrs } = file;
    const [first] = files.find(([, other]) => identity(other) === identity(file))!;
    return { path, first, type, mode, uid, content, xattrs };
  });
}

test('random stacks of layers give the files that a model does, and pass e2fsck', async () => {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-rootfs-'));
  const binary = blockdBinary();
  const blockd = await Blockd.start({ binary, runDir: dir, frontEnd: 'none' });
  onTestFinished(() => blockd.stop().then(() => rmSync(dir, { recursive: true })));
  await fc.assert(
    fc.asyncProperty(stacks, async (layers) => {
      const model = new Model();
      const disk = new TestDisk({ blockd, binary, dir }, 16 * 2 ** 20);
      for (const layer of layers) await disk.apply(tarOf(model.applyLayer(layer)));
      const expected = [...model.paths].map(([path, { file }]): [string, any] => [path, file]);
      expect(summary(Object.entries(await disk.read()), (file) => file.inode)).toEqual(
        summary(expected, (file) => file),
      );
    }),
    { seed: 3, numRuns: 20, endOnFailure: true },
  );
});
