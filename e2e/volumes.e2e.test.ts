// Volumes, artifacts and disk-only pauses, on two nodes.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { startStack, waitFor } from '@offshoot/testing';
import { vmmOf } from './node-resources';

let stack;
let made = 0;
const call = (name, request = {}) => stack.client.call(name, request);
const refused = (code, message) => ({ code, message: expect.stringMatching(message) });
const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');
const otherNode = async (id) =>
  (await call('sandbox.get', { id })).nodeId === 'node-1' ? 'node-2' : 'node-1';

async function newVolume() {
  const { name } = await call('volume.create', { name: `v${made++}`, sizeMib: 128 });
  const mounting = (mode = 'write', more = {}) =>
    stack.create({ volumes: [{ name, path: '/data', mode }], ...more });
  /** Runs shell text on a copy of the volume, as it was last saved. */
  const saved = async (script) => {
    const id = await mounting('copy');
    return stack.sh(id, script).finally(() => call('sandbox.delete', { id }));
  };
  return { name, mounting, saved };
}

beforeAll(async () => {
  const env = { OFFSHOOT_COLLECT_GRACE_MS: '1000', OFFSHOOT_POOL_SIZE: '1' };
  stack = await startStack({ booted: true, nodes: 2, env });
});
afterEach(() => stack.deleteAll());
afterAll(() => stack?.stop());

test('a volume keeps files that were never synced, beyond its sandbox and on another node', async () => {
  expect(await stack.cli('volume', 'create', 'work', '--size', '128')).toBe('work\n');
  const id = (await stack.cli('create', 'base', '--volume', 'work:/srv/work/')).trim();
  expect(await stack.sh(id, 'ls -A /srv/work; head -c 3M /dev/urandom >/srv/work/a')).toBe('');
  const sum = await stack.sh(id, 'sha256sum /srv/work/a');
  const nodeId = await otherNode(id);
  await call('sandbox.pause', { id });
  await call('sandbox.resume', { id, nodeId });
  await stack.sh(id, 'echo later >/srv/work/b');
  expect(await call('volume.get', { name: 'work' })).toMatchObject({ writerId: id, savedAt: null });
  await call('sandbox.delete', { id });

  await call('node.drain', { id: nodeId });
  const script = 'sha256sum /srv/work/a; cat /srv/work/b; echo third >/srv/work/c';
  const printed = await stack.cli(
    'run',
    'base',
    '--volume',
    'work:/srv/work',
    '--',
    'sh',
    '-c',
    script,
  );
  await call('node.undrain', { id: nodeId });
  expect(printed).toBe(`${sum}\nlater\n`);
  expect(await stack.cli('run', 'base', '--volume', 'work:/mnt:ro', '--', 'cat', '/mnt/c')).toBe(
    'third\n',
  );
  expect(await stack.cli('volume', 'ls')).toMatch(/^work +128 +3\.\d +- +0 /m);
  await stack.cli('volume', 'rm', 'work');
  await expect(stack.create({ volumes: [{ name: 'work', path: '/a' }] })).rejects.toMatchObject(
    refused('not_found', /no volume "work"/),
  );
  expect((await call('sandbox.list')).sandboxes).toEqual([]);
});

test('a volume has one writer or many readers, and a reader changes nothing', async () => {
  const { name, mounting, saved } = await newVolume();
  const racers = await Promise.allSettled([1, 2, 3].map(() => mounting()));
  const [writer, ...others] = racers.flatMap((each) => each.value ?? []);
  expect(others).toEqual([]);
  const held = refused('wrong_state', new RegExp(`${writer} writes`));
  await stack.sh(writer, 'echo first >/data/file');
  await call('sandbox.pause', { id: writer });
  await expect(mounting('read')).rejects.toMatchObject(held);
  await expect(call('volume.delete', { name })).rejects.toMatchObject(held);
  await expect(call('sandbox.snapshot', { id: writer, name: 't' })).rejects.toThrow('has volumes');
  await call('sandbox.delete', { id: writer });

  const readers = await Promise.all([1, 2].map(() => mounting('read')));
  expect(await call('volume.get', { name })).toMatchObject({ writerId: null, readers: 2 });
  await expect(mounting()).rejects.toMatchObject(refused('wrong_state', /reads it/));
  expect((await stack.exec(readers[0], 'echo no >/data/file')).stderr).toContain('Read-only');
  await stack.sh(readers[0], 'mount -o remount,rw /data; echo forced >/data/file; sync', {
    user: 'root',
  });
  expect(await stack.sh(readers[1], 'cat /data/file')).toBe('first');
  await stack.deleteAll();
  const careless = await mounting();
  await stack.sh(careless, 'rm /data/file; sync');
  await stack.cli('rm', '--discard', careless);
  expect(await saved('cat /data/file')).toBe('first');
});

test("a fork has a copy of its parent's volumes, which can become a volume of its own", async () => {
  const [a, b] = [await newVolume(), await newVolume()];
  const id = await stack.create({
    volumes: [
      { name: a.name, path: '/data' },
      { name: b.name, path: '/more' },
    ],
  });
  await stack.sh(id, 'echo shared >/data/file; echo b >/more/file');
  const { sandboxes } = await call('sandbox.fork', { id, count: 2, spread: true });
  for (const child of sandboxes) {
    expect(child.volumes.map(({ mode }) => mode)).toEqual(['copy', 'copy']);
    await stack.sh(child.id, `echo ${child.id} >>/data/file; sync`);
  }
  const winner = sandboxes[1].id;
  await stack.cli('volume', 'create', 'best', '--from', `${winner}:${a.name}`);
  expect(await stack.sh(id, 'cat /data/file')).toBe('shared');
  await stack.deleteAll();
  expect([await a.saved('cat /data/file'), await b.saved('cat /data/file')]).toEqual([
    'shared',
    'b',
  ]);
  const next = await stack.create({ volumes: [{ name: 'best', path: '/best' }] });
  expect(await stack.sh(next, 'cat /best/file')).toBe(`shared\n${winner}`);
});

test("a volume survives its vm-host's crash, its guest's crash, and its writer's timeout", async () => {
  const { mounting, saved } = await newVolume();
  const id = await mounting();
  const { nodeId } = await call('sandbox.checkpoint', { id });
  await stack.sh(id, 'echo before >/data/file');
  await stack.restart(nodeId.replace('node', 'vm-host'));
  await waitFor(() => stack.sh(id, 'grep -q after /data/file || echo after >>/data/file; sync'));
  process.kill(vmmOf(stack, id, nodeId), 'SIGKILL');
  await waitFor(async () => (await call('sandbox.get', { id })).state === 'lost');
  // Its checkpoint is older than what the node saved of the crashed guest.
  await call('sandbox.delete', { id });
  expect(await saved('cat /data/file')).toBe('before\nafter');

  const brief = await mounting();
  await stack.sh(brief, 'echo last >/data/file');
  await call('sandbox.timeout', { id: brief, timeoutMs: 1, onTimeout: 'delete' });
  await waitFor(async () => (await call('sandbox.list')).sandboxes.length === 0);
  expect(await saved('cat /data/file')).toBe('last');
});

test('a disk-only pause keeps every file and no process, and repeats no command', async () => {
  const { mounting, saved } = await newVolume();
  const id = await mounting('write', { env: { KEPT: 'yes' } });
  await stack.sh(id, 'echo disk >~/file; echo volume >/data/file; echo memory >/dev/shm/file');
  const waiting = stack.exec(id, 'echo once >>~/count; sleep 1000');
  await waitFor(() => stack.sh(id, 'test -s ~/count'));
  await stack.cli('pause', id, '--disk-only', '--durable');
  expect(await call('sandbox.get', { id })).toMatchObject({ state: 'paused', diskOnly: true });
  const [child] = (await call('sandbox.fork', { id })).sandboxes;
  await call('sandbox.resume', { id, nodeId: await otherNode(id) });
  expect(await waiting).toMatchObject({ outcome: 'sandbox_lost' });
  for (const each of [id, child.id]) {
    expect(
      await stack.sh(each, 'cat ~/file /data/file ~/count; ls /dev/shm; echo $KEPT; hostname'),
    ).toBe(`disk\nvolume\nonce\nyes\n${each}`);
  }
  await stack.sh(id, 'echo again >>/data/file; echo memory >/dev/shm/file');
  expect(await call('sandbox.pause', { id })).toMatchObject({ diskOnly: false });
  await call('sandbox.resume', { id });
  expect(await stack.sh(id, 'cat /dev/shm/file')).toBe('memory');
  await call('sandbox.delete', { id });
  expect(await saved('cat /data/file')).toBe('volume\nagain');
});

test('an artifact outlives its sandbox, has its checksum, and is served only while its link lasts', async () => {
  const id = await stack.create();
  await stack.sh(
    id,
    'mkdir -p out/sub; head -c 5M /dev/urandom >out/big; : >out/empty; echo "<b>" >"out/sub/é\\";.html"',
  );
  const [sum] = (await stack.sh(id, 'sha256sum out/big')).split(' ');
  const [big, empty, page, folder] = await Promise.all(
    ['out/big', 'out/empty', 'out/sub/é";.html', 'out'].map((path) =>
      call('artifact.create', { id, path }),
    ),
  );
  await expect(call('artifact.create', { id, path: 'none' })).rejects.toMatchObject({
    code: 'not_found',
  });
  await expect(call('artifact.create', { id, path: '/dev/zero' })).rejects.toMatchObject({
    code: 'invalid_request',
  });
  await call('sandbox.delete', { id });

  const bytesOf = async ({ url }) => Buffer.from(await (await fetch(url)).arrayBuffer());
  expect(big).toMatchObject({ name: 'big', kind: 'file', sha256: sum, sizeBytes: 5 << 20 });
  for (const each of [big, empty, folder]) expect(sha256(await bytesOf(each))).toBe(each.sha256);
  expect(folder).toMatchObject({ name: 'out.tar', kind: 'folder' });
  expect(
    sha256(
      execFileSync('tar', ['-xO', '--wildcards', '*big'], {
        input: await bytesOf(folder),
        maxBuffer: 1e7,
      }),
    ),
  ).toBe(sum);
  const { headers } = await fetch(page.url);
  expect(headers.get('content-type')).toBe('application/octet-stream');
  expect(headers.get('content-disposition')).toMatch(/^attachment; filename="/);

  const brief = await call('artifact.link', { id: big.id, expiresInMs: 1 });
  await waitFor(async () => (await fetch(brief.url)).status === 401);
  const link = (await stack.cli('artifact', 'link', big.id)).trim();
  expect((await fetch(link.replace(big.id, empty.id))).status).toBe(401);
  await stack.cli('artifact', 'rm', big.id);
  expect((await fetch(link)).status).toBe(404);
  const first = await call('artifact.list', { limit: 2 });
  const rest = await call('artifact.list', { after: first.next });
  expect([...first.artifacts, ...rest.artifacts].map((each) => each.id).sort()).toEqual(
    [empty.id, page.id, folder.id].sort(),
  );
});

test('volumes and artifacts survive collection and the loss of Redis, and a damaged one is never served', async () => {
  const { name, mounting, saved } = await newVolume();
  const id = await mounting();
  await stack.sh(
    id,
    'echo kept >/data/file; head -c 1M /dev/urandom >/tmp/a; head -c 1M /dev/urandom >/tmp/b',
  );
  const [kept, gone] = await Promise.all(
    ['/tmp/a', '/tmp/b'].map((path) => call('artifact.create', { id, path })),
  );
  await call('sandbox.delete', { id });
  await call('artifact.delete', { id: gone.id });
  const lists = () => Promise.all([call('volume.list'), call('artifact.list')]);
  const before = await lists();
  const blobOf = ({ sha256 }) => join(stack.home, 'store/blobs/sha256', sha256);
  const stored = readFileSync(blobOf(kept));

  await stack.down();
  for (const dir of ['redis', 'image-cache', 'nodes'])
    rmSync(join(stack.home, dir), { recursive: true });
  writeFileSync(blobOf(kept), Buffer.from(stored).fill(0, 1000, 1001).fill(1, 1001, 1002));
  await stack.up(2);
  expect(await waitFor(lists)).toEqual(before);
  await waitFor(async () => {
    await call('store.collect');
    expect(() => readFileSync(blobOf(gone))).toThrow('ENOENT');
  });
  expect(await saved('cat /data/file')).toBe('kept');
  expect(await call('volume.get', { name })).toMatchObject({ writerId: null });
  const download = async () =>
    (await fetch(kept.url)).arrayBuffer().then((bytes) => bytes.byteLength);
  expect(await download().catch(() => 0)).toBeLessThan(1000);
  expect(readFileSync(blobOf(kept))).toHaveLength(stored.length);
});
