import { readFileSync } from 'node:fs';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { isAlive, resourcesOf, vmmOf } from './node-resources';
import { poolMetric } from './pool-metric';
import { startWitness } from './witness';

// `npm run test:firecracker` runs this file too, so it starts few guests and few programs.
let stack: Stack;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);

const metric = (name: 'ready' | 'takes_total', stage: string) => poolMetric(stack, name, stage);

const untilReady = (stage: string, count: number) =>
  waitFor(async () => (await metric('ready', stage)) >= count);

/** Runs `work`, and expects that it took so many of this stage. */
async function taking<T>(stage: string, count: number, work: () => Promise<T>): Promise<T> {
  const before = await metric('takes_total', stage);
  const result = await work();
  expect(await metric('takes_total', stage)).toBe(before + count);
  return result;
}

/** The file that a sandbox's VMM maps as its memory. */
const memoryOf = (id: string) =>
  /^\S+ \S+ \S+ (\S+ \d+) +(\/blocks\/\w+|\/memory)$/m.exec(
    readFileSync(`/proc/${vmmOf(stack, id)}/maps`, 'utf8'),
  )![1];

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_WARM_POOL_SIZE: '2' } });
  await Promise.all([stack.create(), stack.create()]);
});
afterEach(() => stack.deleteAll());
afterAll(() => stack?.stop());

test('warm guests get their own identity, randomness, variables and clock', async () => {
  await untilReady('warm', 2);
  const ids = await taking('warm', 2, () =>
    Promise.all(['a', 'b'].map((WHO) => stack.create({ env: { WHO } }))),
  );
  const script = `echo $HOSTNAME $OFFSHOOT_SANDBOX_ID $WHO $USER; echo $EPOCHSECONDS $SRANDOM$SRANDOM $(</etc/machine-id) $(</proc/sys/kernel/random/boot_id)`;
  const facts = await Promise.all(ids.map(async (id) => (await stack.sh(id, script)).split('\n')));
  expect(facts.map(([names]) => names)).toEqual(ids.map((id, n) => `${id} ${id} ${'ab'[n]} user`));
  const [first, second] = facts.map(([, rest]) => rest!.split(' '));
  expect(Math.abs(Number(first![0]) - Date.now() / 1000)).toBeLessThan(60);
  for (const field of [1, 2, 3]) expect(first![field]).not.toBe(second![field]);

  // Its variables are part of its snapshots.
  const { sandboxes } = await call('sandbox.fork', { id: ids[1]!, count: 1 });
  expect(await stack.sh(sandboxes[0]!.id, 'echo $WHO')).toBe('b');
});

test('a create with a volume, or from a snapshot of a user, takes no warm guest', async () => {
  await untilReady('warm', 1);
  await call('volume.create', { name: 'work' });
  const id = await taking('warm', 0, () =>
    stack.create({ volumes: [{ name: 'work', path: '/work' }] }),
  );
  expect(await stack.sh(id, 'grep -c " /work " /proc/mounts')).toBe('1');
  await call('sandbox.snapshot', { id: await stack.create(), name: 'mine' });
  for (let n = 0; n < 3; n++) await taking('warm', 0, () => stack.create({ template: 'mine' }));
  await call('template.delete', { name: 'mine' });
});

test('resumes and forks take machines that were built ahead, and keep their state and their sharing', async () => {
  const id = await stack.create();
  const ask = await startWitness(stack, id);
  const cycle = () => call('sandbox.pause', { id }).then(() => call('sandbox.resume', { id }));
  const fork = async () =>
    (await call('sandbox.fork', { id, count: 2 })).sandboxes.map((it) => it.id);
  const took = async <T>(count: number, work: () => Promise<T>) => {
    const before = await metric('takes_total', 'built');
    const result = await work();
    return (await metric('takes_total', 'built')) === before + count && result;
  };
  // Each try that misses adds to the demand.
  await waitFor(() => took(1, cycle));
  await ask(id, 1);
  const children = await waitFor(async () => {
    const made: string[] = [];
    if (await took(2, async () => made.push(...(await fork())))) return made;
    await Promise.all(made.map((child) => call('sandbox.delete', { id: child })));
    return false;
  });
  for (const child of children) await ask(child, 2);
  expect(memoryOf(children[0]!)).toBe(memoryOf(children[1]!));
  expect(memoryOf(children[0]!)).not.toBe(memoryOf(id));
});

test('a create outlives the death of everything in the pool, and a restart leaves none of it', async () => {
  await untilReady('warm', 1);
  const { vmmPids } = await resourcesOf(stack);
  for (const pid of vmmPids.filter(isAlive)) process.kill(pid, 'SIGKILL');
  await waitFor(() => !vmmPids.some(isAlive));
  const id = await stack.create();
  await untilReady('warm', 1);

  const pooled = (await resourcesOf(stack)).vmmPids.filter((pid) => pid !== vmmOf(stack, id));
  await stack.restart('vm-host-1');
  expect(pooled.filter(isAlive)).toEqual([]);
  expect(await waitFor(() => stack.sh(id, 'echo $HOSTNAME'))).toBe(id);
  await stack.deleteAll();
  await waitFor(async () => expect((await resourcesOf(stack)).layerFiles).toEqual([]));
});

test('a quiet guest gives back its file cache, and loses nothing', async () => {
  const id = await stack.create();
  const privateMib = () =>
    Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`/proc/${vmmOf(stack, id)}/status`, 'utf8'))![1]) /
    1024;
  await stack.sh(id, 'echo kept >note; fallocate -l 128M big; cat big >/dev/null');
  const full = privateMib();
  await waitFor(() => expect(privateMib()).toBeLessThan(full - 96));
  expect(await stack.sh(id, 'echo $(<note)')).toBe('kept');
});
