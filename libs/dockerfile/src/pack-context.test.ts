import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { Readable } from 'node:stream';
import { readTar } from '@offshoot/tar-reader';
import { scratchDir } from '@offshoot/testing';
import fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { packContext } from './pack-context';
import { TAR_END, tarHeader } from './tar-writer';

function folder(files) {
  const dir = scratchDir(onTestFinished);
  for (const [name, content] of Object.entries<any>({ Dockerfile: 'FROM base', ...files })) {
    fs.mkdirSync(dirname(join(dir, name)), { recursive: true });
    fs.writeFileSync(join(dir, name), content);
  }
  return { dir, out: join(dir, 'out.tar') };
}

const listing = (tar) => execFileSync('tar', ['-tf', tar], { encoding: 'utf8' }).trim().split('\n');

test('packs what the rules keep, with links as links, and not itself', async () => {
  const long = `${'d'.repeat(120)}/${'f'.repeat(120)}`;
  const { dir, out } = folder({
    Dockerfile: 'ARG R\nFROM $R/app\nCOPY --from=Mine a b\nCOPY --from=tool a b',
    '.dockerignore': '.*\nDockerfile\nvendor\n!vendor/*/keep',
    'vendor/a/keep': '',
    'vendor/a/drop': '',
    'vendor/b/drop': '',
    [long]: 'long',
  });
  fs.symlinkSync('/etc', join(dir, 'link'));
  fs.writeFileSync(Buffer.from(`${dir}/z\xff`, 'latin1'), '');
  const packed = await packContext(dir, { out, args: { R: 'localhost:5000' } });

  const names = [dirname(long), long, 'link', 'vendor', 'vendor/a', 'vendor/a/keep', 'z\\377'];
  expect(listing(out)).toEqual(names);
  expect(execFileSync('tar', ['-xOf', out, long]).toString()).toBe('long');
  expect(packed).toMatchObject({
    digest: `sha256:${createHash('sha256').update(fs.readFileSync(out)).digest('hex')}`,
    sizeBytes: fs.statSync(out).size,
    files: 4,
    registries: ['localhost:5000', 'docker.io'],
  });
});

test.each([
  ['base', []],
  ['base:latest', []],
  ['base:5000/app', ['base:5000']],
])('FROM %s names the registries %j', async (image, registries) => {
  const { dir, out } = folder({ Dockerfile: `FROM ${image}` });
  expect((await packContext(dir, { out })).registries).toEqual(registries);
});

test("a Dockerfile's own rules replace the folder's", async () => {
  const { dir, out } = folder({
    'ci/web': 'FROM other',
    'ci/web.dockerignore': '*\n!a',
    '.dockerignore': 'a',
    a: '',
    b: '',
  });
  expect(await packContext(dir, { out, dockerfile: join(dir, 'ci/web') })).toMatchObject({
    dockerfile: 'FROM other',
    dockerignore: '*\n!a',
  });
  expect(listing(out)).toEqual(['a']);
});

test.each([
  [{ Dockerfile: 'FROM base\nVOLUME /v' }, {}, /line 2: VOLUME/],
  [{ '.dockerignore': Buffer.from('secret', 'utf16le') }, {}, /dockerignore is not UTF-8/],
  [{ Dockerfile: '#'.repeat(300_000) }, {}, /more than 256 KiB/],
  [{}, { dockerfile: '/no/such/file' }, /there is no Dockerfile at/],
])('refusal %# leaves no file', async (files, options, message) => {
  const { dir, out } = folder(files);
  await expect(packContext(dir, { out, ...options })).rejects.toThrow(message);
  expect(fs.existsSync(out)).toBe(false);
});

test('any header is read back as it was written', async () => {
  const byte = fc.integer({ min: 1, max: 255 }).map((code) => String.fromCharCode(code));
  const name = fc.string({ unit: byte, minLength: 1, maxLength: 130, size: 'max' });
  const header = fc.record({
    name,
    linkName: name,
    mode: fc.nat(0o7777),
    uid: fc.nat(),
    mtimeSeconds: fc.integer(),
    xattrs: fc.array(fc.tuple(fc.constant('user.a'), name), { maxLength: 1 }),
  });
  await fc.assert(
    fc.asyncProperty(header, async (written) => {
      const tar = [tarHeader({ type: 'symlink', ...written }), TAR_END];
      const entry: any = (await readTar(Readable.from(tar)).next()).value;
      expect({
        name: entry.name.toString('latin1'),
        linkName: entry.linkName.toString('latin1'),
        mode: entry.mode,
        uid: entry.uid,
        mtimeSeconds: entry.mtime.seconds,
        xattrs: [...entry.xattrs].map(([key, value]) => [key, value.toString('latin1')]),
      }).toEqual({ ...written });
    }),
    { seed: 1, numRuns: 200 },
  );
});
