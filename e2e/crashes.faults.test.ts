import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { nodeResources, onceStill, startStack, waitFor, type Stack } from '@offshoot/testing';
import { expectAtRest, isAlive, nodeDirOf, resourcesOf, stateOf, vmmOf } from './node-resources';

// With no pool, every VMM process and jail on a node belongs to a sandbox.
const env = { OFFSHOOT_POOL_SIZE: '0', OFFSHOOT_MAX_SANDBOXES: '6' };
const isRoot = process.getuid!() === 0;

let stack: Stack;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const get = (id: string) => call('sandbox.get', { id });
const nodeDir = () => nodeDirOf(stack);
const resources = () => resourcesOf(stack);

/** A sandbox with a mark in its memory, and a check that some sandbox still has that mark. */
async function marked() {
  const id = await stack.create();
  const file = { path: '/dev/shm/mark' };
  await call('file.write', { id, ...file, data: id });
  const intact = async (holder = id) =>
    expect(atob((await call('file.read', { id: holder, ...file })).data)).toBe(id);
  return { id, intact };
}

/** Starts an exec that never ends, and returns once it runs. */
async function endlessExec(id: string) {
  const result = call('sandbox.exec', { id, script: 'touch started; sleep 1000' });
  await waitFor(() => call('file.stat', { id, path: 'started' }));
  return { result };
}

/** The boot snapshot of `base`, once it is in the object store. */
const sharedBoot = () =>
  waitFor(() => {
    const [name] = fs
      .readdirSync(join(stack.home, 'store/boots'))
      .filter((n) => n.endsWith('.json'));
    return JSON.parse(fs.readFileSync(join(stack.home, 'store/boots', name!), 'utf8'));
  });

const storedManifest = (id: string | null) =>
  JSON.parse(fs.readFileSync(join(stack.home, `store/snapshots/${id}.json`), 'utf8')).content
    .snapshot.manifest;

const blobFile = ({ digest }: { digest: string }) =>
  join(stack.home, 'store/blobs', digest.replace(':', '/'));

/** Ends a node, and empties its cache and image-cache's before they are needed again. */
async function forgetCaches(node: number) {
  for (const dir of [`nodes/node-${node}/cache`, 'image-cache']) {
    const root = join(stack.home, dir);
    for (const name of fs.readdirSync(root, { recursive: true }) as string[]) {
      if (/[0-9a-f]{64}\/\d+$/.test(name)) fs.rmSync(join(root, name), { force: true });
    }
  }
  await Promise.all([stack.restart(`vm-host-${node}`), stack.restart('image-cache')]);
}

/** After each test, a node must hold nothing but its cache. */
function expectNoLeaks(options: () => Parameters<typeof startStack>[0]) {
  beforeAll(async () => {
    stack = await startStack({ booted: true, ...options() });
    await call('sandbox.delete', { id: await stack.create() });
    await sharedBoot();
    await expectAtRest(stack);
  });
  afterEach(() => expectAtRest(stack));
}

describe('when a process dies', () => {
  expectNoLeaks(() => ({ env }));
  afterAll(() => stack?.stop());

  test('a killed VMM ends its exec and its stream, and the record says why', async () => {
    const { id, intact } = await marked();
    await call('sandbox.pause', { id });
    await call('sandbox.resume', { id });
    const { result } = await endlessExec(id);
    const { commandId } = (await call('command.list', { id })).commands.find(({ exit }) => !exit)!;
    const stream = stack.client
      .follow({ id, commandId })
      .next()
      .catch((error) => error);

    process.kill((await resources()).vmmPids[0]!, 'SIGKILL');
    expect(await result).toMatchObject({ commandId, outcome: 'sandbox_lost', exitCode: null });
    expect(await stream).toMatchObject({ code: 'sandbox_lost' });
    expect(await get(id)).toMatchObject({ state: 'lost', cause: expect.stringMatching(/VMM/) });
    await expect(call('sandbox.resume', { id })).rejects.toMatchObject({ code: 'sandbox_lost' });

    // The resume did not use up the last good snapshot.
    await call('sandbox.resume', { id, recover: true });
    await intact();
  });

  test('a guest whose kernel panics is lost, with the reason', async () => {
    const id = await stack.create();
    const result = await stack.exec(id, 'echo c >/proc/sysrq-trigger', { user: 'root' });
    expect(result).toMatchObject({
      outcome: 'sandbox_lost',
      cause: expect.stringMatching(/Kernel panic.*sysrq/),
    });
  });

  test('deleting a sandbox under an exec is no result of the command', async () => {
    const id = await stack.create();
    const { result } = await endlessExec(id);
    await call('sandbox.delete', { id });
    expect(await result).toMatchObject({ outcome: 'sandbox_lost', cause: 'it was deleted' });
  });

  test('a killed blockd loses running guests alone, and leaks nothing', async () => {
    const [running, paused] = [await marked(), await marked()];
    await call('sandbox.pause', { id: paused.id });
    const { result } = await endlessExec(running.id);
    const { blockdPids, vmmPids, wardenPids, cgroups } = await resources();
    const { pid } = await stack.ready('vm-host-1');

    process.kill(blockdPids[0]!, 'SIGKILL');
    await stack.ready('vm-host-1', pid);
    expect(await result).toMatchObject({ outcome: 'sandbox_lost' });
    const cause = expect.stringMatching(/blockd/);
    expect(await get(running.id)).toMatchObject({ state: 'lost', cause });
    expect([...vmmPids, ...blockdPids, ...wardenPids].filter(isAlive)).toEqual([]);
    expect(cgroups.filter((dir) => fs.existsSync(dir))).toEqual([]);
    const log = fs.readFileSync(join(stack.home, 'logs/vm-host-1.log'), 'utf8');
    expect(log.split('\n').filter((line) => line.includes('leaked'))).toEqual([]);

    await call('sandbox.resume', { id: paused.id });
    await paused.intact();
    await (await marked()).intact();
  });

  test('a vm-host that is told to stop pauses its guests first', async () => {
    const { id, intact } = await marked();
    await stack.restart('vm-host-1', 'SIGTERM');
    expect(await get(id)).toMatchObject({ state: 'paused', cause: 'its node stopped' });
    await call('sandbox.resume', { id });
    await intact();
  });

  test('no other process takes a guest or a snapshot with it, and a retry reattaches', async () => {
    const [running, paused] = [await marked(), await marked()];
    await call('sandbox.pause', { id: paused.id });
    const request = { id: running.id, script: 'echo ran >>runs; mkfifo gate; cat gate runs' };
    const idempotencyKey = randomUUID();
    // Its reply is lost with the gateway.
    call('sandbox.exec', request, { idempotencyKey }).catch(() => undefined);
    await waitFor(() => call('file.stat', { id: running.id, path: 'gate' }));

    for (const name of [
      'gateway',
      'scheduler',
      'snapshot-store',
      'image-cache',
      'metering',
      'redis',
      'nats',
    ]) {
      await stack.restart(name);
    }
    await waitFor(() => running.intact());
    const retry = waitFor(() => call('sandbox.exec', request, { idempotencyKey }));
    await waitFor(() => stack.sh(running.id, 'echo open >gate'));
    expect((await retry).stdout).toBe('open\nran\n');
    await waitFor(() => call('sandbox.resume', { id: paused.id }));
    await paused.intact();
    await waitFor(
      async () => (await call('usage.get', { sandboxId: paused.id })).runningSeconds > 0,
    );
  });

  test.each(['create', 'pause', 'fork'] as const)(
    'a %s that the scheduler dies in completes on retry',
    async (verb) => {
      const { id, intact } = await marked();
      const http = await stack.connect('http', 120_000);
      const [node, scheduler] = [await stack.ready('vm-host-1'), await stack.ready('scheduler')];
      const request = { create: { template: 'base' }, pause: { id }, fork: { id, count: 3 } }[verb];
      const underWay = async () => {
        const { sandboxes } = await call('sandbox.list', {});
        return sandboxes.some(({ state }) => state === 'starting' || state === 'pausing');
      };
      // Holding the node still keeps a create or a pause open. A fork is open while a child starts.
      if (verb !== 'fork') process.kill(node.pid, 'SIGSTOP');
      const reply = http.call(`sandbox.${verb}`, request as any);
      await Promise.race([waitFor(underWay), reply]).finally(() => {
        process.kill(scheduler.pid, 'SIGKILL');
        process.kill(node.pid, 'SIGCONT');
      });
      await reply;
      await http.close();
      await stack.ready('scheduler', scheduler.pid);

      const { sandboxes } = await call('sandbox.list', {});
      const states = {
        create: ['running', 'running'],
        pause: ['paused'],
        fork: Array(4).fill('running'),
      };
      expect(sandboxes.map(({ state }) => state)).toEqual(states[verb]);
      expect((await resources()).vmmPids).toHaveLength(verb === 'pause' ? 0 : sandboxes.length);
      if (verb === 'pause') await call('sandbox.resume', { id });
      await intact(verb === 'fork' ? sandboxes.at(-1)!.id : id);
    },
  );

  test('a fork that the scheduler dies in, and that nobody retries, leaves no child', async () => {
    const { id, intact } = await marked();
    const [node, scheduler] = [await stack.ready('vm-host-1'), await stack.ready('scheduler')];
    const states = async () => (await call('sandbox.list', {})).sandboxes.map(({ state }) => state);
    const forked = call('sandbox.fork', { id, count: 5 }).then(
      () => true,
      () => false,
    );
    await Promise.race([waitFor(async () => (await states()).length > 1), forked]);
    process.kill(scheduler.pid, 'SIGKILL');
    // If the fork was quicker than the kill, all of its children must be there.
    const expected = Array((await forked) ? 6 : 1).fill('running');
    await waitFor(async () => expect(await states()).toEqual(expected));
    expect(nodeResources(nodeDir(), node.pid).vmmPids).toHaveLength(expected.length);
    await intact();
  });

  test('an exec that a crash cut off does not run again in the recovered sandbox', async () => {
    const id = await stack.create();
    await call('sandbox.pause', { id });
    await call('sandbox.resume', { id });
    const { result } = await endlessExec(id);
    const [{ pid }, vmm] = [await stack.ready('vm-host-1'), vmmOf(stack, id)];
    for (const victim of [pid, vmm]) process.kill(victim, 'SIGKILL');
    await stack.ready('vm-host-1', pid);
    await waitFor(async () => (await get(id)).state === 'lost');
    await call('sandbox.resume', { id, recover: true });
    expect(await result).toMatchObject({ outcome: 'sandbox_lost' });
    await expect(call('file.stat', { id, path: 'started' })).rejects.toMatchObject({
      code: 'not_found',
    });
  });

  test('a fork that the node has no room for leaves no child', async () => {
    const { id, intact } = await marked();
    await expect(call('sandbox.fork', { id, count: 8 })).rejects.toMatchObject({
      code: 'no_capacity',
      retryable: true,
    });
    expect((await call('sandbox.list', {})).sandboxes).toMatchObject([{ id, state: 'running' }]);
    expect((await resources()).vmmPids).toHaveLength(1);
    await intact();
  });

  test('a damaged layer fails its readers alone, and never reads as zeros', async () => {
    const [damaged, neighbour] = [await marked(), await marked()];
    const { snapshotId } = await call('sandbox.pause', { id: damaged.id, durable: true });
    const { manifest } = JSON.parse(
      fs.readFileSync(join(nodeDir(), `snapshots/${snapshotId}.json`), 'utf8'),
    );
    const layer = join(nodeDir(), `layers/${manifest.memory.at(-1).id}.lsmt`);
    const good = fs.readFileSync(layer);
    // All the data, but neither the header nor the index: the fault shows only when a page is read.
    const indexOffset = Number(good.readBigUInt64LE(good.length - 4096 + 32));
    fs.writeFileSync(layer, Buffer.from(good).fill(0, 4096, indexOffset), { flag: 'r+' });
    const blob = blobFile(storedManifest(snapshotId).memory.at(-1));
    fs.renameSync(blob, `${blob}-away`);

    await expect(call('sandbox.resume', { id: damaged.id })).rejects.toMatchObject({
      code: 'corrupt',
    });
    expect((await get(damaged.id)).state).toBe('paused');
    await neighbour.intact();
    // The node's copy stays damaged, and gives way to the stored one.
    fs.renameSync(`${blob}-away`, blob);
    await call('sandbox.resume', { id: damaged.id });
    await damaged.intact();
  });

  test('a paused sandbox needs no cache, and a cold read waits for image-cache', async () => {
    const { id, intact } = await marked();
    await call('sandbox.pause', { id });
    await forgetCaches(1);
    await waitFor(() => call('sandbox.resume', { id }));
    await intact();

    const { pid } = await stack.ready('image-cache');
    process.kill(pid, 'SIGKILL');
    const check = 'cd /; grep usr/bin/git$ var/lib/dpkg/info/git.md5sums | md5sum -c';
    expect(await stack.sh(id, check)).toBe('usr/bin/git: OK');
    await stack.ready('image-cache', pid);
  });

  test('a command that fails for want of a blob has no result', async () => {
    const id = await stack.create();
    // Too large to be fetched ahead, and not in the guest's page cache.
    await stack.sh(id, 'dd if=/dev/urandom of=big bs=1M count=24 iflag=fullblock oflag=direct');
    const { snapshotId } = await call('sandbox.pause', { id, durable: true });
    const blob = blobFile(storedManifest(snapshotId).disk.at(-1));
    fs.rmSync(join(nodeDir(), `snapshots/${snapshotId}.json`));
    await forgetCaches(1);
    await waitFor(() => call('sandbox.resume', { id }));
    await stack.sh(id, 'cat /dev/null');
    fs.renameSync(blob, `${blob}-away`);
    try {
      await expect(stack.exec(id, 'cat big >/dev/null')).rejects.toMatchObject({
        code: 'corrupt',
        message: expect.stringMatching(/could not be fetched/),
      });
    } finally {
      fs.renameSync(`${blob}-away`, blob);
    }
    expect(await stack.exec(id, 'cat big >/dev/null && exit 3')).toMatchObject({
      exitCode: 3,
    });
  });

  test('a boot snapshot that is damaged in the store is made anew', async () => {
    const { manifest, startup } = await sharedBoot();
    const bytes = fs.readFileSync(blobFile(manifest.memory[0]));
    fs.writeFileSync(blobFile(manifest.memory[0]), bytes.fill(0, 4096, bytes.length - 2 ** 20));
    // With its pack, a start would not read the blob.
    fs.rmSync(blobFile(startup.pack.blob));
    await forgetCaches(1);

    await (await marked()).intact();
    await waitFor(async () => (await sharedBoot()).manifest.id !== manifest.id);
  });
});

if (!isRoot) console.log('skipped: filling a disk needs root, to mount a small one');

describe.runIf(isRoot)('when the disk fills', () => {
  expectNoLeaks(() => ({
    env,
    prepare(home) {
      const dir = join(home, 'nodes/node-1');
      fs.mkdirSync(dir, { recursive: true });
      execFileSync('mount', ['-t', 'tmpfs', '-o', 'size=1g,mode=700', 'small-disk', dir]);
    },
  }));
  afterAll(() => stack?.stop(() => void execFileSync('umount', [nodeDir()])));

  test.each([0, 1, 6])(
    'a capture with %i MiB left fails, and the next one is whole',
    async (leftMib) => {
      const { id } = await marked();
      const write = 'head -c 8M /dev/urandom >/dev/shm/memory; head -c 1M /dev/urandom >disk; sync';
      const check = 'cksum </dev/shm/memory; dd if=disk iflag=direct bs=1M status=none | cksum';
      const sums = await stack.sh(id, `${write}; ${check}`);
      const filler = join(nodeDir(), 'filler');
      // The node may still be writing its cache, or freeing what an earlier test left.
      await waitFor(async () => {
        fs.rmSync(filler, { force: true });
        const { bsize } = fs.statfsSync(nodeDir());
        const bavail = await onceStill(() => fs.statfsSync(nodeDir()).bavail);
        execFileSync('fallocate', ['-l', `${bavail * bsize - leftMib * 2 ** 20}`, filler]);
      });
      try {
        for (const attempt of [
          () => call('sandbox.pause', { id }),
          () => call('sandbox.snapshot', { id, name: 'never' }),
          () => call('sandbox.fork', { id }),
        ]) {
          await expect(attempt()).rejects.toMatchObject({ code: 'no_space' });
          expect((await call('sandbox.list', {})).sandboxes).toMatchObject([
            { id, state: 'running' },
          ]);
        }
        expect(await stack.sh(id, 'echo alive')).toBe('alive');
      } finally {
        fs.rmSync(filler);
      }
      await call('sandbox.pause', { id });
      await call('sandbox.resume', { id });
      expect(await stack.sh(id, check)).toBe(sums);
    },
  );
});

describe('when one of two nodes goes silent', () => {
  beforeAll(async () => {
    stack = await startStack({
      booted: true,
      nodes: 2,
      env: { ...env, OFFSHOOT_LEASE_MS: '8000' },
    });
  });
  afterAll(() => stack?.stop());

  test('its sandboxes are lost until it returns, and the other node goes on', async () => {
    const made = await Promise.all([marked(), marked(), marked(), marked()]);
    const placed = await Promise.all(
      made.map(async (each) => ({ ...each, nodeId: (await get(each.id)).nodeId })),
    );
    const [kept, deleted] = placed.filter(({ nodeId }) => nodeId === 'node-1');
    expect(placed.filter(({ nodeId }) => nodeId === 'node-2')).toHaveLength(2);
    // One node booted for both: no two boots log the same times.
    const log = 'dmesg | head -n 200 | cksum';
    const logs = await Promise.all(made.map(({ id }) => stack.sh(id, log, { user: 'root' })));
    expect(new Set(logs).size).toBe(1);

    const { pid } = await stack.ready('vm-host-1');
    process.kill(pid, 'SIGSTOP');
    try {
      await waitFor(
        async () => (await call('sandbox.list', { state: 'lost' })).sandboxes.length === 2,
      );
      expect((await get(kept!.id)).cause).toBe('node node-1 stopped answering');
      expect(stateOf(vmmOf(stack, kept!.id))).toBe('T');
      expect((await call('node.list', {})).nodes.map(({ state }) => state)).toEqual([
        'down',
        'ready',
      ]);
      expect((await get(await stack.create())).nodeId).toBe('node-2');
      await call('sandbox.delete', { id: deleted!.id });
    } finally {
      process.kill(pid, 'SIGCONT');
    }
    await waitFor(async () => (await get(kept!.id)).state === 'running');
    await kept!.intact();
    await waitFor(async () => expect((await resources()).vmmPids).toHaveLength(1));
  });
});
