import { spawnSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { blockdBinary, checkoutRoot } from '@offshoot/assets';
import { Blockd } from '@offshoot/block-client';
import { tarOf, type Entry } from '@offshoot/test-images';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { ending, spawnConfined } from './confined';
import { Debugfs } from './debugfs';
import { MKE2FS_CONFIG, makeFilesystem } from './make-filesystem';
import { TestDisk } from './test-disk';

const MIB = 2 ** 20;
const GIB = 2 ** 30;
const never = new AbortController().signal;
let rig;
beforeAll(async () => {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-rootfs-'));
  const binary = blockdBinary();
  rig = { dir, binary, blockd: await Blockd.start({ binary, runDir: dir, frontEnd: 'none' }) };
});
afterAll(async () => {
  await rig.blockd.stop();
  rmSync(rig.dir, { recursive: true });
});

const bytes = (latin1: string) => Buffer.from(latin1, 'latin1');
const file = (path: string, data: string | Buffer = path): Entry => ({ path: bytes(path), data });
const link = (path: string, target: string): Entry => ({ path, type: 'link', target });
const symlink = (path: string, target: string): Entry => ({ path, type: 'symlink', target });
const many = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, index) => make(index));

/** Records for the entry that follows. */
function pax(records: Record<string, string | number>): Entry {
  const lines = Object.entries(records).map(([key, value]) => ` ${key}=${value}\n`);
  const data = lines.map((line) => `${line.length + 7}`.padStart(7, '0') + line).join('');
  return { path: 'pax', type: 'pax', data: bytes(data) };
}

async function stack(...layers: Entry[][]) {
  const disk = new TestDisk(rig);
  for (const layer of layers) await disk.apply(tarOf(layer));
  return disk;
}
const filesOf = async (...layers: Entry[][]) => (await stack(...layers)).read();
const pathsOf = async (...layers: Entry[][]) => Object.keys(await filesOf(...layers)).sort();

describe('what is kept', () => {
  test('owners, modes, times, devices and FIFOs', async () => {
    const files = await filesOf([
      { path: './', mode: 0o700, uid: 5 },
      { path: 'su', mode: 0o6755, uid: 70_000, gid: 80_000 },
      pax({ uid: 4294967294, mtime: '1700000001.123456789' }),
      { path: '/tmp/', mode: 0o1777 },
      ...['0', '-1', '-1.25', '4000000000', '9000000000'].flatMap((mtime) => [
        pax({ mtime }),
        file(`at${mtime}`),
      ]),
      { path: 'dev/null', type: 'char', device: [1, 3], mode: 0o666 },
      { path: 'dev/zero-zero', type: 'char', device: [0, 0] },
      { path: 'dev/big', type: 'block', device: [4095, 1_048_575] },
      { path: 'dev/pipe', type: 'fifo', mode: 0 },
    ]);
    expect(files).toMatchObject({
      su: { type: 'regular', mode: 0o6755, uid: 70_000, gid: 80_000 },
      tmp: { type: 'directory', mode: 0o1777, uid: 4294967294, mtime: '1700000001.123456789' },
      at0: { mtime: '0.000000000' },
      'at-1': { mtime: '-1.000000000' },
      'at-1.25': { mtime: '-2.750000000' },
      at4000000000: { mtime: '4000000000.000000000' },
      at9000000000: { mtime: '9000000000.000000000' },
      dev: { type: 'directory', mode: 0o755, uid: 0, gid: 0 },
      'dev/null': { type: 'character', content: '1:3', mode: 0o666 },
      'dev/zero-zero': { type: 'character', content: '0:0' },
      'dev/big': { type: 'block', content: '4095:1048575' },
      'dev/pipe': { type: 'FIFO', mode: 0 },
    });
  });

  test('any name, and any target of a link', async () => {
    const names = ['a b', ' ', '"', "'", '-rf', '<2>', '#', '\\', '\r', '\xff\xfe', 'x', '...'];
    names.push('a\nkill_file <2>', 'lost+found', '__proto__', '"'.repeat(255));
    const targets = [...names, 'y'.repeat(59), 'y'.repeat(60), '"\n'.repeat(2047) + '\xff'];
    const deep = `${'d'.repeat(255)}/`.repeat(4) + 'end';
    const links = targets.flatMap((linkpath, index) => [
      pax({ linkpath }),
      symlink(`${index}`, ''),
    ]);
    const files = await filesOf(
      [...names.map((name) => file(name, bytes(name))), file(deep)],
      links,
    );
    expect(names.map((name) => files[name].content)).toEqual(names);
    expect(targets.map((_, index) => files[index].content)).toEqual(targets);
    expect(files[deep].content).toBe(deep);
    expect(Object.keys(files)).toHaveLength(names.length + targets.length + 5);
  });

  test('extended attributes, which a later entry replaces and a removal frees', async () => {
    const capability = Buffer.from('0100000200200000000000000000000000000000', 'hex');
    const acl = Buffer.from(
      '02000000010006000000000002000400701101000400040000000000100004000000000020000000' +
        '00000000',
      'hex',
    );
    const large = { 'user.large': Buffer.from(many(3000, (index) => index)) };
    const kept = { 'security.capability': capability, 'user.a "b" -c': '', ...large };
    const disk = await stack([
      { path: 'ping', xattrs: { ...kept, 'com.apple.quarantine': 'dropped' } },
      { path: 'shared/', xattrs: { 'system.posix_acl_default': acl, ...large } },
      { ...symlink('link', 'ping'), xattrs: { 'user.no': '1', 'trusted.yes': 'z'.repeat(200) } },
      { path: 'twice', data: 'first', xattrs: large },
      file('twice'),
    ]);
    const latin1 = (xattrs: object) =>
      Object.fromEntries(Object.entries(xattrs).map(([k, v]) => [k, v.toString('latin1')]));
    const files = await disk.read();
    expect(files.ping.xattrs).toEqual(latin1(kept));
    expect(files.shared.xattrs).toEqual(latin1({ 'system.posix_acl_default': acl, ...large }));
    expect(Object.keys(files.link.xattrs)).toEqual(['trusted.yes']);
    expect(files.twice.xattrs).toEqual({});

    await disk.apply(tarOf([{ path: 'shared/' }, file('.wh.ping'), file('.wh.link')]));
    expect((await disk.read()).shared.xattrs).toEqual({});
    await disk.apply(tarOf([file('.wh.shared')]));
    expect(Object.keys(await disk.read())).toEqual(['twice']);
  });

  test('a sparse file that is larger than the disk', async () => {
    const map = `0,2,${5 * GIB + 1},3`;
    const disk = await stack([
      pax({ 'GNU.sparse.size': 6 * GIB, 'GNU.sparse.map': map }),
      file('sparse', 'abcde'),
    ]);
    expect((await disk.read()).sparse).toMatchObject({ sizeBytes: 6 * GIB, sectors: 16 });
    const [block] = disk.ask([`bmap sparse ${(5 * GIB) / 4096}`]);
    const offset = Number(block) * 4096;
    const found = await rig.blockd.read({ layers: disk.layers, offset, length: 4096 });
    expect(found.toString('latin1', 0, 5)).toBe('\0cde\0');
  });

  test('zeros, where a removed file of a lower layer had its bytes', async () => {
    const data = Buffer.concat([bytes('a'), Buffer.alloc(3 * MIB), bytes('b'), Buffer.alloc(MIB)]);
    const tar = tarOf([file('.wh.old'), file('new', data)]);
    const disk = await stack([file('old', Buffer.alloc(5 * MIB, 7))]);
    await disk.apply(
      (async function* () {
        for (let at = 0; at < tar.length; at += 70_000) yield tar.subarray(at, at + 70_000);
      })(),
    );
    expect(bytes((await disk.read()).new.content).equals(data)).toBe(true);
  });

  test('hard links, within a layer and across layers', async () => {
    const disk = await stack(
      [file('a', 'old'), link('b', 'a'), symlink('s', 'a'), link('t', './s')],
      [link('d/c', '/b'), link('a', 'a')],
    );
    let files = await disk.read();
    expect(files['d/c']).toMatchObject({ inode: files.a.inode, links: 3, content: 'old' });
    expect(files.t).toMatchObject({ type: 'symlink', links: 2 });
    await disk.apply(tarOf([file('a', 'new'), file('.wh.b')]));
    files = await disk.read();
    expect([files.a, files['d/c']]).toMatchObject([
      { links: 1, content: 'new' },
      { links: 1, content: 'old' },
    ]);
  });

  test('a large folder, indexed, as it grows and shrinks', async () => {
    // Enough for an index of two levels, whose hashes e2fsck checks.
    const name = (index: number) => bytes(`d/${index}\xe9`.padEnd(250, 'n'));
    const disk = await stack([
      file('f'),
      ...many(8000, (index) => ({ ...link('', 'f'), path: name(index) })),
    ]);
    await disk.apply(tarOf(many(300, (index) => file(`d/${'s'.repeat(index % 70)}${index}`, ''))));
    await disk.check();
    const [folder, target] = disk.ask(['stat d', 'stat f']);
    expect(folder).toMatch(/Flags: 0x81000/);
    expect(Number(/Size: (\d+)/.exec(folder)![1])).toBeGreaterThan(510 * 4096);
    expect(target).toMatch(/Links: 8001 /);
    await disk.apply(tarOf([file('d/.wh..wh..opq'), file('d/only')]));
    expect(await disk.read()).toMatchObject({ d: { sizeBytes: 4096 }, f: { links: 1 } });
  });
});

describe('whiteouts', () => {
  const lower = [file('d/a'), file('d/sub/b'), file('d/sub/deep/c'), file('keep')];

  test('remove files and whole folders, also when stored as hard links', async () => {
    const upper = [file('d/.wh.a', ''), link('d/.wh.sub', 'd/.wh.a'), link('empty', 'd/.wh.a')];
    const ignored = [file('.wh.absent'), file('keep/.wh.x')];
    expect(await pathsOf(lower, [...upper, ...ignored])).toEqual(['d', 'empty', 'keep']);
  });

  test.each([
    ['an opaque marker first', 'd/.wh..wh..opq', 0],
    ['an opaque marker last', 'd/.wh..wh..opq', 2],
    ['a whiteout first', '.wh.d', 0],
    ['a whiteout last', '.wh.d', 2],
  ])('%s hides only the lower layers', async (_, marker, at) => {
    const upper = [file('d/new'), file('d/sub/new')].toSpliced(at, 0, file(marker));
    expect(await pathsOf(lower, upper)).toEqual(['d', 'd/new', 'd/sub', 'd/sub/new', 'keep']);
  });

  test("AUFS's own files go, and links to them stay", async () => {
    const layer = [file('.wh..wh.aufs'), file('.wh..wh.plnk/1', 'x'), link('a', '.wh..wh.plnk/1')];
    expect(Object.entries(await filesOf(layer))).toMatchObject([['a', { content: 'x', links: 1 }]]);
  });
});

test('paths go through symbolic links, which never lead out of the root', async () => {
  const links = [symlink('lib', 'usr/lib'), symlink('usr/abs', '/etc'), symlink('up', '../../..')];
  const upper = [file('lib/a'), file('usr/abs/b'), file('up/c'), link('lib/d', 'up/c')];
  expect(await pathsOf([file('usr/lib/old'), ...links], [...upper, file('lib/.wh.old')])).toEqual(
    'c etc etc/b lib up usr usr/abs usr/lib usr/lib/a usr/lib/d'.split(' '),
  );
});

describe('a bad layer', () => {
  test.each<[Entry[], string, RegExp]>([
    [[file('a/../../x')], 'invalid_image', /"a\/..\/..\/x" escapes/],
    [[link('a', '../etc/passwd')], 'invalid_image', /escapes/],
    [[link('a', '/etc/passwd')], 'invalid_image', /hard link .* not a file/],
    [[{ path: 'd/' }, link('a', 'd')], 'invalid_image', /not a file/],
    [[file('d/.wh...')], 'invalid_image', /whiteout/],
    [[symlink('.', 'x')], 'invalid_image', /root folder/],
    [[symlink('a', 'a'), file('a/b')], 'invalid_image', /loop/],
    [[file('a'), file('a/b')], 'invalid_image', /not a folder/],
    [[file('n'.repeat(256))], 'invalid_image', /255 bytes/],
    [[symlink('a', '')], 'invalid_image', /empty/],
    [[{ path: 'a', xattrs: { 'user.a\nb': '' } }], 'invalid_image', /one line/],
    [[{ path: 'a', xattrs: { 'user.a': 'x'.repeat(5000) } }], 'invalid_image', /4 KiB/],
    [[{ path: 'a', xattrs: { 'system.posix_acl_access': 'rwxrwx' } }], 'invalid_image', /access/],
    [[file('a/'.repeat(3000) + 'b')], 'too_large', /longer than 4095/],
    [[symlink('s', 'a/'.repeat(2000)), file(`s/${'a/'.repeat(99)}b`)], 'too_large', /deep/],
    [many(200, (index) => file(`${index}/${'a/'.repeat(2000)}.wh.b`)), 'too_large', /many names/],
    [[pax({ size: GIB }), file('bomb')], 'too_large', /do not fit a disk of 16 MiB/],
    [[file('full', Buffer.alloc(15 * MIB, 1))], 'too_large', /do not fit a disk of 16 MiB/],
    [many(1100, (index) => file(`${index}`, '')), 'too_large', /1024 files/],
  ])('%#: is refused with its cause', async (layer, code, message) => {
    await expect(new TestDisk(rig, 16 * MIB).apply(tarOf(layer))).rejects.toMatchObject({
      code,
      message: expect.stringMatching(message),
    });
  });
});

describe('the filesystem', () => {
  test('starts empty, like the built-in one, and ready to grow', async () => {
    const settings = (config: string) => config.slice(config.indexOf('[defaults]'));
    const builtIn = readFileSync(join(checkoutRoot(), 'deploy/templates/base/mke2fs.conf'), 'utf8');
    expect(MKE2FS_CONFIG).toBe(settings(builtIn));
    const disk = new TestDisk(rig, 8 * GIB);
    await disk.apply(Buffer.alloc(0));
    expect(await disk.read()).toEqual({});
    const [stats, root] = disk.ask(['stats', 'stat /']);
    expect(stats).toMatch(/Reserved GDT blocks: +127\n/);
    expect(root).toMatch(/Mode: +0755[^]*User: +0 +Group: +0 /);
    expect(statSync(disk.layers[0]).size).toBeLessThan(MIB);
  });

  test('takes from a large base only what a small layer touches', async () => {
    const disk = await stack(many(2000, (index) => file(`${index % 100}/${index}`, '')));
    await disk.apply(tarOf([file('7/new'), file('8/.wh.8')]));
    await disk.check();
    expect(statSync(disk.layers[1]).size).toBeLessThan(20 * 4096);
  });
});

describe('the tools', () => {
  test('see only the system and their folder, with no network and no capability', async () => {
    const dir = mkdtempSync(join(rig.dir, 'confined-'));
    const script = 'ls /; touch /x /usr/x here; ulimit -v; setpriv -d | grep -i "bounding"';
    const child = spawnConfined(dir, ['sh', '-c', `${script}; echo ready; read _`], {});
    const ended = ending(child);
    let output = '';
    await new Promise<void>((resolve) =>
      child.stdout.on('data', (data) => (output += data).includes('ready') && resolve()),
    );
    const inside = readFileSync(`/proc/${child.pid}/task/${child.pid}/children`, 'utf8').trim();
    const net = (pid: string) => spawnSync('readlink', [`/proc/${pid}/ns/net`]).stdout.toString();
    expect(net(inside)).not.toBe(net('self'));
    child.stdin.end('\n');
    expect((await text(child.stderr)).match(/Read-only file system/g)).toHaveLength(2);
    expect(await ended).toBeNull();
    expect(output).toMatch(/^(bin\n)?(lib\n)?(lib64\n)?(sbin\n)?scratch\nusr\n2097152\n.*none/);
    expect(statSync(join(dir, 'here')).isFile()).toBe(true);
  });

  test.each([
    ['a complaint', 'write absent x', undefined],
    ['a usage message', 'ea_set', undefined],
    ['an unforetold inode', 'write mke2fs.conf x', 99],
    ['the death', null, undefined],
  ])('%s of debugfs is a failure', async (name, command, inode) => {
    const dir = join(rig.dir, name);
    mkdirSync(dir);
    writeFileSync(join(dir, 'disk'), Buffer.alloc(16 * MIB));
    await makeFilesystem(dir, 'disk', 16 * MIB, never);
    const debugfs = new Debugfs(dir, 'disk', 16 * MIB, never);
    if (command === null) await debugfs.stop();
    else debugfs.run(command, inode);
    await expect(debugfs.finish()).rejects.toMatchObject({ code: 'internal' });
  });
});
