import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, readdirSync, rmSync, utimesSync, writeFileSync } from 'node:fs';
import { createServer, type Server } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { create } from 'tar';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { ensureFirecracker, FIRECRACKER_VERSION } from './firecracker';

const SUFFIX = `v${FIRECRACKER_VERSION}-x86_64`;
const NAME = `firecracker-${SUFFIX}.tgz`;

let dir: string;
let server: Server;
let requests: number;
let published: { archive?: Buffer; checksum?: string; hangUpAfterBytes?: number };

/** An archive laid out like the official one, with fake programs. */
function fakeRelease(programs = ['Firecracker', 'Jailer'], version = FIRECRACKER_VERSION) {
  const source = mkdtempSync(join(dir, 'source-'));
  const folder = join(source, `release-${SUFFIX}`);
  mkdirSync(folder);
  for (const program of programs) {
    const path = join(folder, `${program.toLowerCase()}-${SUFFIX}`);
    writeFileSync(path, `#!/bin/sh\necho ${program} v${version}\n`);
    writeFileSync(`${path}.debug`, 'symbols');
  }
  return create({ gzip: true, sync: true, cwd: source }, [`release-${SUFFIX}`]).read() as Buffer;
}

function publish(archive: Buffer) {
  const checksum = `${createHash('sha256').update(archive).digest('hex')}  ${NAME}\n`;
  published = { archive, checksum };
}

const ensure = (retry = false) =>
  ensureFirecracker({
    cache: join(dir, 'cache'),
    releasesUrl: `http://127.0.0.1:${(server.address() as any).port}/download`,
    retry,
  });
const releases = () => join(dir, 'cache/firecracker');

beforeEach(async () => {
  vi.stubEnv('no_proxy', '*');
  dir = mkdtempSync(join(tmpdir(), 'release-'));
  requests = 0;
  published = {};
  server = createServer(({ url = '' }, reply) => {
    requests++;
    // The real host redirects to another for the bytes.
    const prefix = `/download/v${FIRECRACKER_VERSION}/`;
    if (url.startsWith(prefix)) {
      return reply.writeHead(302, { location: `/${url.slice(prefix.length)}` }).end();
    }
    const { archive, checksum, hangUpAfterBytes } = published;
    if (url === `/${NAME}.sha256.txt` && checksum) return reply.end(checksum);
    if (url !== `/${NAME}` || !archive) return reply.writeHead(404).end();
    reply.writeHead(200, { 'content-length': archive.length });
    if (!hangUpAfterBytes) return reply.end(archive);
    reply.write(archive.subarray(0, hangUpAfterBytes), () => reply.destroy());
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
});

afterEach(() => {
  vi.unstubAllEnvs();
  server.close();
  rmSync(dir, { recursive: true });
});

test('a release that matches its checksum is kept by version, and fetched once', async () => {
  publish(fakeRelease());
  const kept = join(releases(), `v${FIRECRACKER_VERSION}`);
  const expected = {
    firecracker: {
      binary: join(kept, 'firecracker'),
      jailer: join(kept, 'jailer'),
      version: FIRECRACKER_VERSION,
    },
    firecrackerAbsence: null,
  };
  expect(await ensure()).toEqual(expected);
  expect(readdirSync(kept).sort()).toEqual(['firecracker', `${NAME}.sha256.txt`, 'jailer']);
  requests = 0;
  expect(await ensure(true)).toEqual(expected);
  expect(requests).toBe(0);
});

test.each<[string, () => unknown, RegExp]>([
  ['a wrong checksum', () => (published.checksum = `${'0'.repeat(64)}  ${NAME}`), /not match/],
  ['a web page for a checksum', () => (published.checksum = '<html>'), /is not a checksum/],
  ['no checksum', () => delete published.checksum, /404/],
  ['a truncated archive', () => (published.archive = fakeRelease().subarray(0, 99)), /not match/],
  ['a broken connection', () => (published.hangUpAfterBytes = 99), /curl exited with 18/],
  ['an archive cut before it was summed', () => publish(fakeRelease().subarray(0, 99)), /zlib/],
  ['no jailer', () => publish(fakeRelease(['Firecracker'])), /holds no jailer/],
  ['another version', () => publish(fakeRelease(undefined, '0.1.0')), /holds v0.1.0/],
])('%s installs nothing, and gives a one-line reason', async (_name, spoil, reason) => {
  publish(fakeRelease());
  spoil();
  const { firecracker, firecrackerAbsence } = await ensure();
  expect(firecracker).toBeNull();
  expect(firecrackerAbsence).toMatch(reason);
  expect(firecrackerAbsence).not.toContain('\n');
  expect(readdirSync(releases()).filter((name) => /^v|work/.test(name))).toEqual([]);
});

test('a failure is not retried until that is asked for, or a day has passed', async () => {
  const failure = await ensure();
  requests = 0;
  expect(await ensure()).toEqual(failure);
  expect(requests).toBe(0);
  await ensure(true);
  expect(requests).toBeGreaterThan(0);

  publish(fakeRelease());
  const note = readdirSync(releases()).find((name) => name.startsWith('.failed'))!;
  const longAgo = new Date(Date.now() - 25 * 3600_000);
  utimesSync(join(releases(), note), longAgo, longAgo);
  expect((await ensure()).firecracker).not.toBeNull();
});
