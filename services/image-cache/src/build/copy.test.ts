import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { OffshootError } from '@offshoot/contracts';
import { tarOf, type Entry } from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import fc from 'fast-check';
import { afterAll, beforeAll, beforeEach, describe, expect, test } from 'vitest';
import { FakeCluster } from './fake-cluster';
import { isLinkLocal } from './link-local';
import { Spool } from './spool';

let dir: string;
let cluster: FakeCluster;
beforeEach(async ({ onTestFinished }) => {
  dir = scratchDir(onTestFinished);
  cluster = await new FakeCluster(dir).start();
  onTestFinished(() => cluster.stop());
});

/** What the guest is sent. */
async function copy(line, files: Entry[] | Buffer = [], more = {}) {
  const context = cluster.upload(Buffer.isBuffer(files) ? files : tarOf(files));
  await cluster.build(`FROM base\n${line}`, { context, ...more });
  return cluster.unpacked.splice(0);
}

const FILES: Entry[] = [
  { path: './a.c', data: 'A', uid: 9 },
  { path: 'd/', mode: 0o700 },
  { path: 'd/b.c', data: 'B', mode: 0o600 },
  { path: 'd/twin', type: 'link', target: 'd/b.c' },
  { path: 'd/up', type: 'symlink', target: '../../../a.c' },
  { path: 'alias', type: 'symlink', target: '/d' },
  { path: 'host', type: 'symlink', target: '/etc/passwd' },
  { path: 'loop', type: 'symlink', target: 'loop' },
];

describe('COPY', () => {
  test.each([
    ['COPY a.c /x/y', ['/x:y file 644 0 A']],
    ['COPY ../a.c /x/y/', ['/x/y:a.c file 644 0 A']],
    ['COPY alias/up /x/', ['/x:up file 644 0 A']],
    ['COPY *.c ?/*.c none* /x/', ['/x:a.c file 644 0 A', '/x:b.c file 600 0 B']],
    ['COPY a.c d/up /x/', ['/x:a.c file 644 0 A', '/x:up file 644 0 A']],
    ['COPY none* /x/', []],
    [
      'COPY --chmod=a+r alias /x',
      ['/x:b.c file 644 0 B', '/x:twin hardlink 644 0 b.c', '/x:up symlink 777 0 ../../../a.c'],
    ],
  ])('%s', async (line, sent) => expect(await copy(line, FILES)).toEqual(sent));

  test.each([
    ['COPY host /', '"/host" is not in the context'],
    ['COPY loop /', '"/loop" is not in the context'],
    ['COPY a.c/x /', '"/a.c/x" is not in the context'],
    ['COPY a.c d/b.c /x', 'with several sources, the destination must be a folder'],
  ])('%s fails', (line, message) =>
    expect(copy(line, FILES)).rejects.toThrow(`line 2: ${message}`),
  );

  test('a file goes into a folder that exists', async () => {
    cluster.handlers.stat = () => 'directory';
    expect(await copy('COPY a.c /x', FILES)).toEqual(['/x:a.c file 644 0 A']);
  });

  test('--link is a copy, unless it would replace a link', async () => {
    cluster.handlers.stat = ({ path }) => (path === '/x/d' ? 'symlink' : 'directory');
    expect(await copy('COPY --link a.c /x/', FILES)).toHaveLength(1);
    await expect(copy('COPY --link . /x/', FILES)).rejects.toThrow('symbolic link "/x/d"');
  });

  test('names that are not UTF-8, and sparse files, arrive whole', async () => {
    fs.mkdirSync(join(dir, 'in'));
    const path = Buffer.from(`${dir}/in/\xff`, 'latin1');
    fs.writeFileSync(path, '');
    fs.chmodSync(path, 0o644);
    fs.truncateSync(path, 100_000);
    fs.appendFileSync(path, 'end');
    const tar = execFileSync('tar', ['--sparse', '-C', join(dir, 'in'), '-c', '.']);
    expect(await copy('COPY * /', tar)).toEqual([`/:\xff file 644 0 ${'\0'.repeat(100_000)}end`]);
  });
});

describe('the context', () => {
  test("its own rules apply, or else the request's", async () => {
    const files = [...FILES, { path: '.dockerignore', data: '*\r\n!d/twin\r\n' }];
    expect(await copy('COPY . /', gzipSync(tarOf(files)))).toEqual([
      '/:d directory 700 0',
      '/:d/twin file 600 0 B',
    ]);
    await expect(copy('COPY a.c /', files)).rejects.toThrow('.dockerignore leaves it out');
    expect(await copy('COPY a.c /', files, { dockerignore: '' })).toHaveLength(1);
    expect(fs.readdirSync(join(dir, 'scratch'))).toEqual([]);
  });

  test.each<[Entry[] | Buffer, string]>([
    [[{ path: 'a/../../b' }], 'whose name holds ".."'],
    [[{ path: 'l', type: 'symlink', target: '/' }, { path: 'l/x' }], 'that is not a folder'],
    [[{ path: 'h', type: 'link', target: '/etc/passwd' }], 'a hard link to no earlier file'],
    [[{ path: 'a'.repeat(256) }], 'whose name is too long'],
    [[{ path: '.', type: 'symlink', target: '/' }], 'which must be a folder'],
    [tarOf(FILES).subarray(0, 700), 'truncated'],
    [gzipSync(tarOf(FILES)).subarray(0, 50), 'not valid gzip'],
  ])('bad tar %# is refused', async (files, message) => {
    await expect(copy('COPY . /', files)).rejects.toMatchObject({
      code: 'invalid_request',
      message: expect.stringContaining(message),
    });
    expect(cluster.count('open')).toBe(0);
  });

  test('a fuzzed one is refused, or sends only names inside the destination', async () => {
    const path = fc
      .array(fc.constantFrom('a', 'b', 'a', 'b', '.', '', '..'), { minLength: 1, maxLength: 3 })
      .map((names) => names.join('/') || '/');
    const type = fc.constantFrom('file', 'file', 'dir', 'symlink', 'link', 'fifo');
    const entries = fc.array(fc.record({ path, type, target: path }), { maxLength: 4 });
    let sent = 0;
    await fc.assert(
      fc.asyncProperty(entries, fc.constantFrom('.', 'a', '*', '*/*'), async (files, source) => {
        const lines = await copy(`COPY ${source} /to/`, files).catch((error) => {
          expect(error).toBeInstanceOf(OffshootError);
          return [];
        });
        for (const line of lines) expect(line).toMatch(/^\/to:[ab](\/[ab])* /);
        sent += lines.length;
      }),
      { seed: 1, numRuns: 80 },
    );
    expect(sent).toBeGreaterThan(10);
  });

  test('scratch files are bounded together', async () => {
    const spool = new Spool(dir, 'it', 2 ** 20, new AbortController().signal);
    const bytes = () => fs.createReadStream('/dev/zero', { end: 600_000 });
    await spool.keep(bytes());
    await expect(spool.keep(bytes())).rejects.toMatchObject({ code: 'too_large' });
  });
});

describe('ADD', () => {
  const inner = tarOf([{ path: 'in', data: 'I', uid: 4 }]);

  test.each(['cat', 'gzip', 'zstd', 'xz', 'bzip2'])('unpacks a tar from %s', async (program) => {
    const data = execFileSync(program, { input: inner });
    expect(await copy('ADD any /x', [{ path: 'any', data }])).toEqual(['/x:in file 644 4 I']);
  });

  test('copies what only looks like an archive, and fails on a broken one', async () => {
    const files = [
      { path: 'a.tar', data: 'text' },
      { path: 'b.tgz', data: gzipSync('text') },
      {
        path: 'c.tgz',
        data: gzipSync(Buffer.concat([inner, Buffer.alloc(2 ** 21)])).subarray(0, -4),
      },
    ];
    expect((await copy('ADD a.tar b.tgz /', files)).map((line) => line.split(' ')[0])).toEqual([
      '/:a.tar',
      '/:b.tgz',
    ]);
    await expect(copy('ADD c.tgz /', files)).rejects.toMatchObject({
      code: 'build_failed',
      message: expect.stringContaining('"c.tgz" is not valid gzip'),
    });
  });
});

describe('ADD of a URL', () => {
  let url: string;
  let body: string;
  let fetches: number;
  const server = createServer((request, response) => {
    const redirect = (location) => response.writeHead(302, { location }).end();
    const announce = (bytes) => response.writeHead(200, { 'content-length': bytes });
    if (request.url === '/moved') return redirect('/file');
    if (request.url === '/agent') return response.end(request.headers['user-agent']);
    if (request.url === '/loop') return redirect('/loop');
    if (request.url === '/away') return redirect('about:blank');
    if (request.url === '/huge') return announce(2 ** 40).flushHeaders();
    if (request.url === '/short') return announce(9).write('x', () => response.destroy());
    fetches++;
    response.writeHead(request.url === '/file' ? 200 : 404).end(body);
  });
  beforeAll(async () => {
    await once(server.listen(0, '127.0.0.1'), 'listening');
    url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  });
  beforeEach(() => void ([body, fetches] = ['one', 0]));
  afterAll(() => void server.close().closeAllConnections());

  test('is fetched each time, and cached by its content', async () => {
    const add = () => copy(`ADD ${url}/moved /x/`);
    expect([await add(), await add()]).toEqual([['/x:moved file 600 0 one'], []]);
    body = 'two';
    expect(await add()).toEqual(['/x:moved file 600 0 two']);
  });

  test('says who asks', async () => {
    expect(await copy(`ADD ${url}/agent /`)).toEqual(['/:agent file 600 0 offshoot']);
  });

  test('with a checksum is checked, and fetched once', async () => {
    const line = `ADD --checksum=sha512:${createHash('sha512').update('one').digest('hex')} ${url}/file /`;
    expect([await copy(line), await copy(line), fetches]).toEqual([
      ['/:file file 600 0 one'],
      [],
      1,
    ]);
    body = 'two';
    await expect(copy(line, [], { noCache: true })).rejects.toThrow(/has the checksum sha512:/);
  });

  test.each([
    ['none?key=secret', 'build_failed', /none" answered with HTTP 404$/],
    ['loop', 'build_failed', /redirects more than 10/],
    ['away', 'build_failed', /redirects away from http/],
    ['short', 'build_failed', /was cut short/],
    ['huge', 'too_large', /at most 8 GiB/],
  ])('/%s fails', async (path, code, message) => {
    const expected = { code, message: expect.stringMatching(message) };
    await expect(copy(`ADD ${url}/${path} /`)).rejects.toMatchObject(expected);
  });

  test('the rule against link-local addresses', () => {
    const refused = [
      '169.254.0.1',
      '::ffff:169.254.0.1',
      '::ffff:a9fe:1',
      'fe80::1%eth0',
      'FEBF::1',
    ];
    const allowed = ['169.253.255.255', '169.255.0.0', '127.0.0.1', '::1', '2001:db8::1'];
    expect([...refused, ...allowed].filter(isLinkLocal)).toEqual(refused);
  });
});
