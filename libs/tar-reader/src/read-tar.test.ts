import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import fc from 'fast-check';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { readTar, TAR_LIMITS, type TarOptions } from './index';

const bytes = (latin1: string) => Buffer.from(latin1, 'latin1');

async function* chunked(archive: Buffer, size: number) {
  for (let at = 0; at < archive.length; at += size) yield archive.subarray(at, at + size);
}

/** Each entry, with its names as latin1, and its stored bytes as `{offset: text}`. */
async function list(archive, options: TarOptions = {}, chunkBytes = 700) {
  const source = Buffer.isBuffer(archive) ? chunked(archive, chunkBytes) : archive;
  const entries: any[] = [];
  for await (const entry of readTar(source, options)) {
    const runs: Record<number, string> = {};
    let [start, end] = [0, -1];
    for await (const { offset, data } of entry.content()) {
      if (offset !== end) runs[(start = offset)] = '';
      runs[start] += data.toString('latin1');
      end = offset + data.length;
    }
    const { content: _, name, linkName, xattrs, ...rest } = entry;
    entries.push({
      ...rest,
      name: name.toString('latin1'),
      linkName: linkName.toString('latin1'),
      xattrs: Object.fromEntries(
        [...xattrs].map(([key, value]) => [key, value.toString('latin1')]),
      ),
      runs,
    });
  }
  return entries;
}

function reseal(archive: Buffer, at = 0) {
  const header = archive.subarray(at, at + 512).fill(' ', 148, 156);
  const sum = header.reduce((total, byte) => total + byte, 0);
  header.write(`${sum.toString(8).padStart(6, '0')}\0`, 148);
}

function member(name: string, flag: string, body = '', size = body.length) {
  const block = Buffer.alloc(512 + Math.ceil(body.length / 512) * 512);
  block.write(name, 0, 'latin1');
  block.write(size.toString(8).padStart(11, '0'), 124);
  block.write(flag, 156);
  block.write('ustar\x0000', 257);
  block.write(body, 512, 'latin1');
  reseal(block);
  return block;
}
const pax = (records: string[], flag = 'x') =>
  member('pax', flag, records.map((r) => `${`${r.length + 8}`.padStart(6, '0')} ${r}\n`).join(''));
const archiveOf = (...members: Buffer[]) => Buffer.concat([...members, Buffer.alloc(1024)]);

const LONG = `${'d'.repeat(90)}/${'n'.repeat(90)}`;
const ODD = `caf\xe9 "\n${'o'.repeat(150)}`;
const SPARSE_OFFSETS = Array.from({ length: 30 }, (_, index) => (index + 1) * 2 ** 20);
const SPARSE_FORMATS = [
  ['--format=gnu'],
  ...['0.0', '0.1', '1.0'].map((version) => ['--format=posix', `--sparse-version=${version}`]),
];
let dir: string;
const gnuTar = (...args: string[]) => execFileSync('tar', ['-c', '-C', dir, ...args]);

beforeAll(() => {
  dir = fs.mkdtempSync(join(tmpdir(), 'offshoot-tar-'));
  fs.mkdirSync(join(dir, 'd'.repeat(90)));
  fs.mkdirSync(join(dir, 'odd'));
  fs.writeFileSync(join(dir, 'file'), 'x'.repeat(1000));
  fs.chmodSync(join(dir, 'file'), 0o4751);
  fs.linkSync(join(dir, 'file'), join(dir, 'hard'));
  fs.symlinkSync('file', join(dir, 'soft'));
  fs.writeFileSync(join(dir, LONG), 'long');
  fs.symlinkSync(bytes(ODD), Buffer.concat([Buffer.from(`${dir}/odd/`), bytes(ODD)]));
  const fd = fs.openSync(join(dir, 'sparse'), 'w');
  for (const offset of SPARSE_OFFSETS) fs.writeSync(fd, `${offset}`, offset);
  fs.ftruncateSync(fd, 32 * 2 ** 20);
  fs.closeSync(fd);
});
afterAll(() => fs.rmSync(dir, { recursive: true }));

describe('archives of GNU tar', () => {
  test.each(['v7', 'ustar', 'oldgnu', 'gnu', 'posix'])('the %s format', async (format) => {
    const flags = [`--format=${format}`, '--owner=:7', '--group=:8', '--mtime=@1234'];
    const archive = gnuTar(...flags, '--no-recursion', 'file', 'hard', 'soft', 'odd');
    const entries = await list(archive);
    expect(entries).toMatchObject([
      { type: 'file', name: 'file', mode: 0o4751, uid: 7, gid: 8, mtime: { seconds: 1234 } },
      { type: 'hardlink', name: 'hard', linkName: 'file' },
      { type: 'symlink', name: 'soft', linkName: 'file' },
      { type: 'directory', name: 'odd/' },
    ]);
    const { dataOffset, storedBytes, runs } = entries[0];
    expect(runs).toEqual({ 0: 'x'.repeat(1000) });
    expect(archive.toString('latin1', dataOffset, dataOffset + storedBytes)).toBe(runs[0]);
    expect(await list(archive, {}, 1)).toEqual(entries);
  });

  test("ustar's prefix", async () => {
    expect(await list(gnuTar('--format=ustar', LONG))).toMatchObject([{ name: LONG }]);
  });

  test.each(['gnu', 'posix'])('long names and large numbers in %s', async (format) => {
    const archive = gnuTar(`--format=${format}`, '--owner=:4000000000', '--mtime=@-5', 'odd');
    expect((await list(archive))[1]).toMatchObject({
      name: `odd/${ODD}`,
      linkName: ODD,
      uid: 4_000_000_000,
      mtime: { seconds: -5, nanos: 0 },
    });
  });

  test.each(SPARSE_FORMATS)('a sparse file with %s %s', async (...flags) => {
    const archive = gnuTar('--sparse', '--hole-detection=raw', ...flags, 'sparse', 'soft');
    const [sparse, next] = await list(archive);
    expect(sparse).toMatchObject({ name: 'sparse', sizeBytes: 32 * 2 ** 20 });
    expect(sparse.runs).toEqual(
      Object.fromEntries(SPARSE_OFFSETS.map((offset) => [offset, `${offset}`.padEnd(512, '\0')])),
    );
    expect(next.name).toBe('soft');
  });
});

test("archives of Python's tarfile", async () => {
  const script = `
import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|', encoding='utf-8', pax_headers={'gid': '9'}) as tar:
    device = tarfile.TarInfo('caf\\udce9')
    device.type, device.devmajor, device.devminor, device.mtime = tarfile.BLKTYPE, 259, 70000, 1.5
    device.pax_headers = {'SCHILY.xattr.user.raw': '\\0\\udcff\\n='}
    tar.addfile(device)
    pipe = tarfile.TarInfo('pipe')
    pipe.type, pipe.gid = tarfile.FIFOTYPE, 1 << 30
    tar.addfile(pipe)`;
  expect(await list(execFileSync('python3', ['-c', script]))).toMatchObject([
    {
      type: 'block',
      name: 'caf\xe9',
      gid: 9,
      devMajor: 259,
      devMinor: 70000,
      mtime: { seconds: 1, nanos: 5e8 },
      xattrs: { 'user.raw': '\0\xff\n=' },
    },
    { type: 'fifo', gid: 2 ** 30 },
  ]);
});

test("libarchive's attributes, and GNU tar's escapes", async () => {
  const records = ['SCHILY.xattr.user.a%20b=\0\xff', 'LIBARCHIVE.xattr.user.a%20b=AP8'];
  const [entry] = await list(
    archiveOf(pax([...records, 'SCHILY.xattr.user.%3D=']), member('a', '0')),
  );
  expect(entry.xattrs).toEqual({ 'user.a b': '\0\xff', 'user.=': '' });
});

test('content that is not read is skipped, and cannot be read later', async () => {
  const entries = [];
  for await (const entry of readTar(chunked(gnuTar('file', 'soft'), 512))) entries.push(entry);
  expect(entries).toHaveLength(2);
  await expect(entries[0].content()[Symbol.asyncIterator]().next()).rejects.toThrow(/moved past/);
});

describe('a bad archive', () => {
  const file = member('a', '0', 'text');
  const sparse = (map: string) => [pax(['GNU.sparse.size=9', `GNU.sparse.map=${map}`]), file];

  test.each<[Buffer[], string, RegExp]>([
    [[Buffer.alloc(512, 'text')], 'invalid_image', /does not start with a tar header/],
    [[file, Buffer.from(file).fill('b', 0, 1)], 'invalid_image', /damaged header at byte 1024/],
    [[file, Buffer.alloc(512), file], 'invalid_image', /blank header/],
    [[member('a', 'M')], 'invalid_image', /unknown type "M"/],
    [[member('', '0')], 'invalid_image', /no name/],
    [[member('pax', 'x', '99 a=b\n'), file], 'invalid_image', /damaged PAX/],
    [[pax(['path=a\0b']), file], 'invalid_image', /NUL/],
    [[pax(['size=-1']), file], 'invalid_image', /size that is not a number/],
    [[pax(['uid=4294967296']), file], 'invalid_image', /out of range/],
    [[pax(['path=a'])], 'invalid_image', /truncated/],
    [sparse('4,2,0,2'), 'invalid_image', /out of order/],
    [sparse('8,4'), 'invalid_image', /does not match/],
    [sparse('0,3'), 'invalid_image', /does not match/],
    [[member('pax', 'x', '', 2 ** 30)], 'too_large', /header of more than/],
    [Array(17).fill(pax(['a=b'], 'g')), 'too_large', /16 headers/],
    [[pax([`a=${'b'.repeat(20_000)}`], 'g')], 'too_large', /global/],
    [[member('a', '0', '', 2 ** 32)], 'too_large', /longer than/],
  ])('%#: is refused with its cause', async (members, code, message) => {
    await expect(list(archiveOf(...members), { maxBytes: 2 ** 31 })).rejects.toMatchObject({
      code,
      message: expect.stringMatching(message),
    });
  });

  test('cut anywhere, is truncated; unless after an entry, where that is allowed', async () => {
    const archive = archiveOf(pax(['path=b']), file);
    const dataEnd = 1536 + 4;
    for (let length = 1; length < 2560; length += 3) {
      const cut = archive.subarray(0, length);
      await expect(list(cut)).rejects.toThrow(/truncated/);
      const lenient = list(cut, { endMarkerOptional: true });
      if (length < dataEnd) await expect(lenient).rejects.toThrow(/truncated/);
      else expect(await lenient).toHaveLength(1);
    }
  });

  test('with endless padding is stopped, and its source closed', async () => {
    let [sent, closed] = [0, false];
    async function* endless() {
      try {
        for (yield file; ; sent += 2 ** 20) yield Buffer.alloc(2 ** 20);
      } finally {
        closed = true;
      }
    }
    await expect(list(endless())).rejects.toMatchObject({ code: 'too_large' });
    expect([sent, closed]).toEqual([TAR_LIMITS.trailingBytes, true]);
  });

  test('whose source fails at its very end, fails', async () => {
    async function* unverified() {
      yield archiveOf(file);
      throw new Error('wrong digest');
    }
    await expect(list(unverified())).rejects.toThrow('wrong digest');
  });
});

test('fuzzing finds only clear errors, and content inside its file', async () => {
  const seeds = [
    ...SPARSE_FORMATS.map((flags) => ['--sparse', '--hole-detection=raw', ...flags, 'sparse']),
    ...['v7', 'ustar'].map((format) => [`--format=${format}`, 'file', 'hard', 'soft']),
    ...['gnu', 'posix'].map((format) => [`--format=${format}`, `odd`, LONG]),
  ].map((args) => gnuTar('--blocking-factor=1', '--mtime=@1', ...args));
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(...bytes('0179 \n\0=,-.\x80\xffxgLKS')));
  const place = fc.oneof(fc.nat(511), fc.constantFrom(0, 100, 108, 124, 130, 156, 257, 386, 482));
  const edits = fc.array(fc.tuple(fc.nat(5), place, byte), { minLength: 1, maxLength: 6 });
  const outcomes = new Set<string>();
  await fc.assert(
    fc.asyncProperty(fc.constantFrom(...seeds), edits, async (seed, changes) => {
      const archive = Buffer.from(seed);
      for (const [block, at, value] of changes) {
        // Without a right checksum, a change would get no further than that check.
        const isHeader = /^\d{6}\0 $/.test(
          archive.toString('latin1', block * 512 + 148, block * 512 + 156),
        );
        archive[block * 512 + at] = value;
        if (isHeader) reseal(archive, block * 512);
      }
      const entries = await list(archive, {}, 4000).catch((error) => {
        if (!(error instanceof OffshootError)) throw error;
        outcomes.add(error.message.replace(/\d+|".*"/g, ''));
        return [];
      });
      for (const { runs, sizeBytes } of entries) {
        for (const offset in runs) expect(+offset + runs[offset].length <= sizeBytes).toBe(true);
      }
    }),
    { seed: 1, numRuns: 4000 },
  );
  expect(outcomes.size).toBeGreaterThan(10);
});
