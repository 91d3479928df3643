import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, readdirSync, watch } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { nodeResources, startStack, waitFor, type Stack } from '@offshoot/testing';
import { expectAtRest, isAlive, nodeDirOf, resourcesOf, stateOf, vmmOf } from './node-resources';
import { startWitness } from './witness';

const NODE = 'vm-host-1';
let stack: Stack;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const get = (id: string) => call('sandbox.get', { id });
const create = () => waitFor(() => stack.create());
const reaches = (id: string, state: string) => waitFor(async () => (await get(id)).state === state);
const pause = (id: string) =>
  waitFor(async () => (await get(id)).state === 'paused' || call('sandbox.pause', { id }));

/** Writes a new file to memory and another to the disk. The check reads all so far, past the cache. */
async function scribble(id: string, memoryMib = 1) {
  const read = `cat /dev/shm/scribble-* | cksum
    for f in scribble-*; do dd if=$f iflag=direct bs=1M status=none; done | cksum`;
  const name = `scribble-${randomUUID()}`;
  const sums = await stack.sh(
    id,
    `yes ${name} | head -c ${memoryMib}M >/dev/shm/${name}; yes ${name} | head -c 1M >${name}
    sync; ${read}`,
  );
  return async (holder: string) => expect(await waitFor(() => stack.sh(holder, read))).toBe(sums);
}

async function forkOf(id: string): Promise<string> {
  return (await waitFor(() => call('sandbox.fork', { id }))).sandboxes[0]!.id;
}

beforeAll(async () => {
  stack = await startStack({
    booted: true,
    env: { OFFSHOOT_POOL_SIZE: '1', OFFSHOOT_LEASE_MS: '10000' },
  });
  await create();
  await waitFor(() => readdirSync(join(stack.home, 'store/boots')).length > 0);
  await expectAtRest(stack, 1);
});
afterEach(async ({ task }) => {
  if (!task.name.includes('stack stops')) await expectAtRest(stack, 1);
});
afterAll(() => stack?.stop());

test('a killed vm-host comes back to its guests, and can capture them whole', async () => {
  const id = await create();
  const witness = await startWitness(stack, id);
  // One capture is committed before the crash, and more is written after that.
  const childIntact = await scribble(id);
  const child = await forkOf(id);
  const intact = await scribble(id);
  const script = 'echo ran >>runs; mkfifo gate; cat gate runs';
  const exec = [{ id, script }, { idempotencyKey: randomUUID() }] as const;
  call('sandbox.exec', ...exec).catch(() => undefined);
  await waitFor(() => call('file.stat', { id, path: 'gate' }));
  const guests = [vmmOf(stack, id), vmmOf(stack, child)];
  const before = await waitFor(async () => {
    const held = await resourcesOf(stack);
    return held.vmmPids.length === 3 && held;
  });

  await stack.restart(NODE);
  const after = await resourcesOf(stack);
  expect(after).toMatchObject({ blockdPids: before.blockdPids, wardenPids: before.wardenPids });
  await waitFor(() => expect(before.vmmPids.filter(isAlive).sort()).toEqual(guests.sort()));
  await reaches(id, 'running');
  const reattached = waitFor(() => call('sandbox.exec', ...exec));
  await waitFor(() => stack.sh(id, 'echo open >gate'));
  expect((await reattached).stdout).toBe('open\nran\n');
  await witness(id, 1);
  await childIntact(child);

  const second = await forkOf(id);
  await intact(second);
  await witness(second, 2);
  // What the second process committed must reach a third.
  await stack.restart(NODE);
  await waitFor(() => call('sandbox.snapshot', { id, name: 'adopted' }));
  await intact(await waitFor(() => stack.create({ template: 'adopted' })));
  await call('template.delete', { name: 'adopted' });
  await pause(id);
  await waitFor(() => call('sandbox.resume', { id }));
  await intact(id);
  await witness(id, 2);
  await waitFor(() => stack.deleteAll());
  await waitFor(() => expect(before.cgroups.filter((dir) => existsSync(dir))).toEqual([]));
});

test.each([
  ['fork', 'layers'],
  ['pause', 'layers'],
  ['pause', 'snapshots'],
] as const)('a crash in a %s, as it writes its %s, loses nothing', async (verb, folder) => {
  const id = await create();
  const intact = await scribble(id, 16);
  const { pid } = await stack.ready(NODE);
  const watcher = watch(join(nodeDirOf(stack), folder), (event, name) => {
    if (event === 'rename' && /^[^.]+\.(json|lsmt)$/.test(name ?? '')) watcher.close();
  });
  // It fails, unless it was quicker than the kill.
  const capture = call(`sandbox.${verb}`, { id }).catch(() => undefined);
  await Promise.race([once(watcher, 'close'), capture]);
  process.kill(pid, 'SIGKILL');
  watcher.close();
  await Promise.all([stack.ready(NODE, pid), capture]);

  await pause(id);
  await waitFor(() => call('sandbox.resume', { id }));
  await intact(id);
});

test('a crash in a restore leaves the sandbox as it was, and no VMM', async () => {
  const id = await create();
  const intact = await scribble(id);
  await pause(id);
  const [pooled] = await waitFor(async () => {
    const { vmmPids } = await resourcesOf(stack);
    return vmmPids.length === 1 && vmmPids;
  });
  // The restore takes this VMM, and so cannot end.
  process.kill(pooled!, 'SIGSTOP');
  const resume = call('sandbox.resume', { id }).catch(() => undefined);
  await reaches(id, 'resuming');
  await stack.restart(NODE);
  await resume;

  await waitFor(() => !isAlive(pooled!));
  await waitFor(() => call('sandbox.resume', { id }));
  await intact(id);
});

test('with vm-host away, the warden freezes its guests, and only those still wanted thaw', async () => {
  const [kept, deleted] = [await create(), await create()];
  const witness = await startWitness(stack, kept);
  await stack.sh(kept, 'date -s @1000000000', { user: 'root' });
  const guests = [vmmOf(stack, kept), vmmOf(stack, deleted)];
  const [warden] = (await resourcesOf(stack)).wardenPids;
  process.kill(warden!, 'SIGKILL');
  await waitFor(async () => (await resourcesOf(stack)).wardenPids.some((pid) => pid !== warden));

  const { pid } = await stack.ready(NODE);
  process.kill(pid, 'SIGSTOP');
  try {
    await reaches(kept, 'lost');
    expect(guests.map(stateOf)).toEqual(['T', 'T']);
    await waitFor(() => call('sandbox.delete', { id: deleted }));
  } finally {
    process.kill(pid, 'SIGKILL');
  }
  await stack.ready(NODE, pid);
  await reaches(kept, 'running');
  const askedS = Math.floor(Date.now() / 1000);
  expect(Number(await waitFor(() => stack.sh(kept, 'date +%s')))).toBeGreaterThan(askedS - 60);
  await witness(kept, 1);
  await waitFor(() => expect(guests.map(isAlive)).toEqual([true, false]));
});

test('a blockd that dies along with vm-host loses the running sandboxes alone', async () => {
  const [running, paused] = [await create(), await create()];
  const intact = await scribble(paused);
  await pause(paused);
  const { blockdPids, vmmPids } = await resourcesOf(stack);
  const { pid } = await stack.ready(NODE);
  process.kill(pid, 'SIGSTOP');
  for (const victim of [blockdPids[0]!, pid]) process.kill(victim, 'SIGKILL');

  await stack.ready(NODE, pid);
  await reaches(running, 'lost');
  expect((await get(running)).cause).toMatch(/could not keep it: blockd/);
  expect(vmmPids.filter(isAlive)).toEqual([]);
  await waitFor(() => call('sandbox.resume', { id: paused }));
  await intact(paused);
});

test('when the stack stops, it pauses adopted guests and leaves nothing running', async () => {
  const id = await create();
  await stack.restart(NODE);
  const { pid } = await stack.ready(NODE);
  const { vmmPids, blockdPids, wardenPids, cgroups } = await resourcesOf(stack);
  await stack.down();
  expect([...vmmPids, ...blockdPids, ...wardenPids].filter(isAlive)).toEqual([]);
  expect(cgroups.filter((dir) => existsSync(dir))).toEqual([]);
  expect(nodeResources(nodeDirOf(stack), pid)).toMatchObject({ jails: [], mounts: [] });

  await stack.up();
  expect(await get(id)).toMatchObject({ state: 'paused', cause: 'its node stopped' });
});
