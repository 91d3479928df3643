import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import {
  mkdtempSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { connect, type AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { pipeline } from 'node:stream';
import { createServer, type Server } from 'node:tls';
import { gzipSync } from 'node:zlib';
import { afterAll, beforeAll, expect, test } from 'vitest';
import type { RequestOf } from '@offshoot/sdk';
import {
  busybox,
  digestOf,
  dockerArchive,
  makeCertificate,
  makeImage,
  makeLayer,
  makeOverlaybdLayers,
  REGISTRY_LOGIN,
  startRegistry,
  type Entry,
  type TestImage,
  type TestRegistry,
} from '@offshoot/test-images';
import { startStack, waitFor, type Stack } from '@offshoot/testing';

const MIB = 2 ** 20;
const base = makeLayer([...busybox(), { path: 'ballast', data: randomBytes(MIB) }]);

let stack: Stack;
let dir: string;
let registry: TestRegistry;
/** The same registry behind HTTPS. Only for this name has image-cache a login of its own. */
let front: Server;
let frontHost: string;

beforeAll(async () => {
  dir = mkdtempSync(join(tmpdir(), 'offshoot-test-'));
  registry = await startRegistry({ auth: true });
  const certificate = makeCertificate();
  front = createServer(certificate, (socket) => {
    // Either side may hang up at any time.
    pipeline(
      socket,
      connect(Number(registry.host.split(':')[1]), '127.0.0.1'),
      socket,
      () => undefined,
    );
  });
  await once(front.listen(0, '127.0.0.1'), 'listening');
  frontHost = `127.0.0.1:${(front.address() as AddressInfo).port}`;

  const answer = JSON.stringify({
    Username: REGISTRY_LOGIN.username,
    Secret: REGISTRY_LOGIN.password,
  });
  writeFileSync(join(dir, 'docker-credential-test'), `#!/bin/sh\necho '${answer}'`, {
    mode: 0o755,
  });
  writeFileSync(join(dir, 'config.json'), JSON.stringify({ credHelpers: { [frontHost]: 'test' } }));
  writeFileSync(join(dir, 'ca.pem'), certificate.cert);
  const env = {
    DOCKER_CONFIG: dir,
    NODE_EXTRA_CA_CERTS: join(dir, 'ca.pem'),
    PATH: `${process.env.PATH}:${dir}`,
  };
  stack = await startStack({ env });
});

afterAll(async () => {
  await stack?.stop();
  front?.close();
  await registry?.stop();
  rmSync(dir, { recursive: true, force: true });
});

function pull(image: string, more: Partial<RequestOf<'template.pull'>> = {}) {
  const auths = { [registry.host]: REGISTRY_LOGIN };
  return stack.client.call('template.pull', { image, auths, waitMs: 600_000, ...more });
}

async function pulled(...request: Parameters<typeof pull>) {
  const { error, template } = await pull(...request);
  expect(error).toBeNull();
  return template!;
}

function filesIn(folder: string): string[] {
  return readdirSync(join(stack.home, folder), { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name));
}

const storedBlobs = () => filesIn('store').filter((file) => file.includes('/blobs/'));
const storedBytes = () => storedBlobs().reduce((sum, file) => sum + statSync(file).size, 0);

async function readsOf(digest: string) {
  return (await registry.requests()).filter(
    ({ method, path, status }) => method === 'GET' && path.endsWith(digest) && status < 300,
  );
}

const imageWith = (text: string) => makeImage({ layers: [base, [{ path: 'which', data: text }]] });
const oneLayer = (...entries: Entry[]) => makeImage({ layers: [makeLayer(entries, 'zstd')] });
const noise = () => oneLayer({ path: 'noise', data: randomBytes(MIB) });

// The tests that measure the store come before any boot, whose snapshot is stored in the background.
test.each<[string, () => TestImage, string, RegExp, ((file: string) => void)?]>([
  [
    'escape',
    () => oneLayer({ path: 'a/../../outside', data: 'x' }),
    'invalid_image',
    /"a\/..\/..\/outside"/,
  ],
  [
    'bomb',
    () => oneLayer({ path: 'zeros', data: Buffer.alloc(160 * MIB) }),
    'too_large',
    /disk size/,
  ],
  [
    'wrong-digest',
    noise,
    'invalid_image',
    /layer 1 of .* has the digest sha256:\w+, and should have/,
    (file) => writeFileSync(file, readFileSync(file).fill(0, 9000, 9100)),
  ],
  [
    'truncated',
    noise,
    'invalid_image',
    /is truncated: it has 500000 bytes/,
    (file) => truncateSync(file, 500_000),
  ],
  [
    'wrong-architecture',
    () => makeImage({ layers: [base], architecture: 'arm64' }),
    'invalid_image',
    /is for linux\/arm64, and sandboxes need linux\/amd64/,
  ],
])(
  'a bad image (%s) gets a clear error, and leaves nothing behind',
  async (name, make, code, message, damage) => {
    const image = make();
    const reference = await registry.push(`bad/${name}`, image);
    damage?.(registry.blobFile(image.layers[0]!.digest));
    const before = storedBlobs();

    const job = await pull(reference, { name, diskMib: 64 });
    expect(job).toMatchObject({
      state: 'failed',
      error: { code, message: expect.stringMatching(message) },
    });
    await expect(stack.client.call('template.get', { name })).rejects.toMatchObject({
      code: 'not_found',
    });
    expect(storedBlobs()).toEqual(before);
    const isScratch = (path: string) =>
      /image-cache\/(import|convert)\/(?!blockd\.lock)/.test(path);
    expect(filesIn('image-cache').filter(isScratch)).toEqual([]);
    const descriptors = `/proc/${(await stack.ready('image-cache')).pid}/fd`;
    await waitFor(() => {
      const open = readdirSync(descriptors).map((fd) => readlinkSync(join(descriptors, fd)));
      expect(open.filter(isScratch)).toEqual([]);
    });
  },
);

test('images that share a base store it once', async () => {
  await pulled(await registry.push('team/one', imageWith('one')));
  const before = storedBytes();
  await pulled(await registry.push('team/two', imageWith('two')));
  expect(storedBytes() - before).toBeLessThan(MIB / 4);
});

test('an image pulled with a login keeps its settings, and every kind of file', async () => {
  const program = readFileSync('/bin/busybox');
  const netRaw = Buffer.from('0100000200200000000000000000000000000000', 'hex');
  const longName = `long/${'n'.repeat(200)}`;
  const first: Entry[] = [
    ...['gone', 'gone-folder/file', 'opaque/old', 'opaque/deep/old', 'kept/a', 'kept/b'].map(
      (path) => ({ path }),
    ),
    { path: 'original', data: 'linked' },
    { path: 'cap/grep', data: program, mode: 0o755, xattrs: { 'security.capability': netRaw } },
    { path: 'setuid', mode: 0o6755, uid: 1234, gid: 5678 },
    { path: 'device', type: 'char', device: [1, 3] },
    { path: longName, data: 'long' },
    { path: Buffer.from('latin/caf\xe9', 'latin1'), data: 'latin' },
  ];
  const second: Entry[] = [
    { path: '.wh.gone' },
    { path: '.wh.gone-folder', type: 'link', target: '.wh.gone' },
    { path: 'opaque/new' },
    { path: 'opaque/.wh..wh..opq' },
    { path: 'kept/.wh.a' },
    { path: 'link', type: 'link', target: 'original' },
  ];
  const image = makeImage({
    layers: [base, makeLayer(first, 'zstd'), makeLayer(second, 'plain')],
    config: {
      Env: ['PATH=/bin', 'GREETING=a=b c'],
      User: 'app',
      WorkingDir: '/not/in/the/image',
      Labels: { team: 'rl' },
      ExposedPorts: { '80/tcp': {} },
    },
  });
  const reference = await registry.push('team/rich:1', image);

  expect((await pull(reference, { auths: undefined })).error).toMatchObject({
    code: 'permission_denied',
  });
  const [template] = await Promise.all(
    ['rich', 'rich-2', 'rich-3'].map((name) => pulled(reference, { name })),
  );
  expect(template).toMatchObject({ source: reference, labels: { team: 'rl' }, ports: ['80/tcp'] });
  for (const { digest } of [image.config, ...image.layers])
    expect(await readsOf(digest)).toHaveLength(1);

  const checks = {
    'echo "$GREETING" $(id -un) $HOME $PWD': 'a=b c app /home/app /not/in/the/image',
    'echo $(ls -a / | grep -c -e gone -e .wh.) $(ls -A /opaque) $(ls -A /kept)': '0 new b',
    'echo $(cat /link) $(stat -c %h /link) $(stat -c %i /link /original | uniq | wc -l)':
      'linked 2 1',
    '/cap/grep CapEff /proc/self/status': 'CapEff:\t0000000000002000',
    'grep CapEff /proc/self/status': 'CapEff:\t0000000000000000',
    'echo $(stat -c "%a %u:%g" /setuid /home/app /bin/busybox /kept /)':
      '6755 1234:5678 755 1000:1000 755 0:0 755 0:0 755 0:0',
    'stat -c "%F %t:%T" /device': 'character special file 1:3',
    [`echo $(cat /${longName}) $(cat "$(printf '/latin/caf\\351')")`]: 'long latin',
  };
  const id = await stack.create({ template: 'rich' });
  expect((await stack.sh(id, Object.keys(checks).join('\n'))).split('\n')).toEqual(
    Object.values(checks),
  );
});

test('a sandbox starts straight from a reference, with its sizes', async () => {
  await registry.push('team/three', imageWith('three'));
  const sizes = { vcpus: 2, memoryMib: 256, diskMib: 10_240 };
  const sandbox = await stack.client.call('sandbox.create', {
    template: `${frontHost}/team/three`,
    ...sizes,
  });
  expect(sandbox).toMatchObject(sizes);
  expect(await readsOf(base.digest)).toHaveLength(1);
  const seen = await stack.sh(
    sandbox.id,
    'echo $(cat /which) $PWD $(nproc) $(awk "/MemTotal/ { print \\$2 }" /proc/meminfo) $(stat -f -c "%b %S" /)',
  );
  const [which, cwd, cpus, memoryKib, blocks, blockBytes] = seen.split(' ');
  expect([which, cwd, cpus]).toEqual(['three', '/', '2']);
  expect(Number(memoryKib) / 1024).toSatisfy((mib: number) => mib > 160 && mib <= 256);
  expect((Number(blocks) * Number(blockBytes)) / MIB).toSatisfy(
    (mib: number) => mib > 9500 && mib <= 10_240,
  );
});

test('an overlaybd image runs by range reads alone, also after a restart', async () => {
  const late = randomBytes(MIB);
  // The file that is read late lies between two others, out of reach of any reading ahead.
  const ballast = [randomBytes(12 * MIB), late, randomBytes(12 * MIB)];
  const files = [
    ...busybox(),
    ...ballast.map((data, index) => ({ path: `ballast-${index}`, data })),
  ];
  const layers = await makeOverlaybdLayers(files, 'from the upper layer');
  await pulled(await registry.push('team/lazy', makeImage({ layers })), { name: 'lazy' });
  const readBytes = async () => {
    const reads = (await Promise.all(layers.map(({ digest }) => readsOf(digest)))).flat();
    return reads.reduce((sum, { bytes }) => sum + bytes, 0);
  };
  expect(await readBytes()).toBeLessThan(MIB);

  const id = await stack.create({ template: 'lazy' });
  expect(await stack.sh(id, 'cat /upper')).toBe('from the upper layer');
  await stack.restart('image-cache');
  const beforeLate = await readBytes();
  expect(await stack.sh(id, 'echo sha256:$(sha256sum < /ballast-1)')).toBe(`${digestOf(late)} -`);
  expect(await readBytes()).toSatisfy((bytes: number) => bytes > beforeLate && bytes < 12 * MIB);
  expect(new Set((await readsOf(layers[0].digest)).map(({ status }) => status))).toEqual(
    new Set([206]),
  );

  const secrets = [
    REGISTRY_LOGIN.password,
    btoa(`${REGISTRY_LOGIN.username}:${REGISTRY_LOGIN.password}`),
  ];
  const texts = [...filesIn('store'), ...filesIn('logs')].filter(
    (file) => !/\/(blobs|\.staging)\//.test(file),
  );
  expect(
    texts.filter((file) => secrets.some((secret) => readFileSync(file).includes(secret))),
  ).toEqual([]);
});

test('an overlaybd image that a copy has gzipped, and robbed of its annotations, is still one', async () => {
  const layers = (await makeOverlaybdLayers([], 'text')).map(({ data }) => makeLayer(data));
  await pulled(await registry.push('team/copied', makeImage({ layers })));
  expect(storedBlobs().map((file) => `sha256:${basename(file)}`)).toEqual(
    expect.arrayContaining(layers.map(({ diffId }) => diffId)),
  );
});

test('the CLI pulls one image of a gzipped archive', async () => {
  const named = (name: string) =>
    makeImage({ layers: [[{ path: name }]], config: { Labels: { name } } });
  const path = join(dir, 'saved.tar.gz');
  writeFileSync(path, gzipSync(dockerArchive({ 'a:1': named('a'), 'b:1': named('b') })));
  await stack.cli('template', 'pull', `docker-archive:${path}:b:1`, '--name', 'saved');
  expect((await stack.client.call('template.get', { name: 'saved' })).labels).toEqual({
    name: 'b',
  });
});
