import { MAX_STEPS, OffshootError } from '@offshoot/contracts';
import { untilAvailable } from '@offshoot/service';
import { waitFor } from '@offshoot/testing';
import { keys } from '../keys';
import { hold, test } from '../test-rig';

const fail = () => Promise.reject(new OffshootError('no_space', 'the disk is full'));

test('a checkpoint that fails leaves a step with no state, or no sandbox if it is the first', async ({
  rig: { sim, node, create, add, steps, list },
  expect,
}) => {
  const { id } = await create({ history: true });
  node.before.checkpoint = fail;
  await expect(create({ history: true })).rejects.toMatchObject({ code: 'no_space' });
  await expect(sim.call('sandbox.fork', { id, count: 2 })).rejects.toThrow('the disk is full');
  expect([await list(), node.guests.size]).toMatchObject([[{ id }], 1]);

  await add(id);
  delete node.before.checkpoint;
  await add(id, { refusal: 'over quota' });
  await add(id);
  expect(await steps(id)).toMatchObject([
    { durability: 'node' },
    { parent: 0, durability: null, cause: 'the disk is full' },
    { parent: 1, durability: null, cause: 'over quota' },
    { parent: 2, durability: 'node', cause: null },
  ]);
  await expect(sim.call('sandbox.rewind', { id, step: 1 })).rejects.toThrow('the disk is full');
});

test('a rewind that fails leaves the sandbox running as it was', async ({
  rig: { sim, node, create, add, get, held },
  expect,
}) => {
  const { id, deadline } = await create({ history: true });
  await add(id);
  node.before.start = (request: any) => request.from.snapshotId === held(id)[0] && fail();
  await expect(sim.call('sandbox.rewind', { id, step: 0 }, 'again')).rejects.toThrow('is full');
  expect(await get(id)).toMatchObject({ state: 'running', step: 1, deadline });
  expect(node.starts.at(-1)?.snapshotId).toBe(held(id).at(-1));

  delete node.before.start;
  const rewound = await sim.call('sandbox.rewind', { id, step: 0 }, 'again');
  expect(rewound).toMatchObject({ state: 'running', step: 0, deadline, recovery: null });
  expect(await sim.call('sandbox.rewind', { id, step: 0 }, 'again')).toEqual(rewound);
  await expect(add(id, { sinceMs: 600_000 })).rejects.toThrow('taken back');
});

test('a replica that dies in a step or in a rewind costs neither', async ({
  rig: { sim, replica, node, create, add, steps, becomes, held },
  expect,
}) => {
  const [stepping, rewinding] = [await create({ history: true }), await create({ history: true })];
  await add(rewinding.id);
  const gates = [hold(node, 'checkpoint'), hold(node, 'pause')];
  const operations = [
    () => add(stepping.id, { key: 'command' }),
    () => sim.call('sandbox.rewind', { id: rewinding.id, step: 0 }, 'rewind'),
  ];
  for (const operation of operations) operation().catch(() => undefined);
  for (const gate of gates) await gate.reached();
  await replica.kill();
  for (const gate of gates) gate.release();
  await sim.addReplica();

  await becomes(rewinding.id, { state: 'running', step: 1, epoch: 2 });
  const retries = operations.map((operation) => untilAvailable<unknown>(120_000, operation));
  expect(await Promise.all(retries)).toMatchObject([{ number: 1 }, { step: 0 }]);
  expect(await steps(stepping.id)).toMatchObject([{}, { number: 1, durability: 'node' }]);
  expect(held(stepping.id)).toHaveLength(2);
});

test("after its node's death a sandbox goes on from the last durable step of its branch", async ({
  rig: { sim, node, create, add, becomes, held },
  expect,
}) => {
  const { id } = await create({ history: true });
  for (let step = 1; step <= 2; step++) await add(id);
  const abandoned = held(id)[2]!;
  await sim.call('sandbox.rewind', { id, step: 1 });
  await sim.catalogue.review(id);
  for (let step = 3; step <= 5; step++) await add(id);
  const [zero, one, , three, four] = held(id).filter(
    (each) => sim.catalogue.get(each).manifest.origin.kind === 'checkpoint',
  );
  for (const each of [zero, one, three, four, abandoned]) await sim.catalogue.store(each!);
  await sim.catalogue.review(id);
  const other = await sim.addNode();
  await node.leave();

  await becomes(id, { state: 'lost' });
  await expect(sim.call('sandbox.fork', { id, step: 5, queueMs: 0 })).rejects.toThrow('is down');
  await sim.call('sandbox.fork', { id, step: 2, history: false });
  const resumed = await sim.call('sandbox.resume', { id, recover: true });
  expect(resumed).toMatchObject({ step: 4, nodeId: other.id, recovery: { count: 1 } });
  expect(other.starts.map(({ snapshotId }) => snapshotId)).toEqual([abandoned, four]);
  expect(await add(id)).toMatchObject({ number: 6, parent: 4 });
});

test('retention spares step 0, the state that it goes on from, and a fork that is starting', async ({
  rig: { sim, node, create, add, held },
  expect,
}) => {
  const { id } = await create({ history: { keepSteps: 1 } });
  await add(id);
  const [zero, one] = held(id);
  for (const each of [zero, one]) await sim.catalogue.store(each!);
  const start = hold(node, 'start');
  const forking = sim.call('sandbox.fork', { id, step: 1, history: false });
  await start.reached();
  await add(id);
  const two = held(id)[2]!;
  await sim.catalogue.store(two);
  expect(await sim.catalogue.review(id)).toMatchObject({ discard: [], again: true });
  start.release();
  await forking;
  await sim.catalogue.review(id);
  expect(held(id)).toEqual([zero, two]);

  await sim.call('sandbox.delete', { id });
  await sim.catalogue.review(id);
  expect([held(id), await sim.redis.exists(keys.steps(id), keys.keptSteps(id))]).toEqual([[], 0]);
});

test('a long history comes in pages that fit a message, and forgets its oldest steps', async ({
  rig: { sim, create, add },
  expect,
}) => {
  const { id } = await create({ history: true });
  const stdout = '"'.repeat(32 * 1024);
  const command = {
    commandId: 'c',
    argv: null,
    script: 'x',
    clipped: false,
    user: null,
    cwd: null,
    outcome: 'exited',
    exitCode: 0,
    signal: null,
    durationMs: 1,
    truncated: false,
    stdout,
    stderr: stdout,
    stdoutBytes: 0,
    stderrBytes: 0,
  };
  for (let step = 1; step <= 8; step++) await add(id, { command });
  const first = await sim.call('history.export', { id });
  await sim.call('sandbox.rewind', { id, step: 1 });
  let { text, next } = first;
  while (next !== null) {
    const page = await sim.call('history.export', { id, after: next });
    [text, next] = [text + page.text, page.next];
  }
  expect(first.next).not.toBeNull();
  const numbers = text.match(/.+/g)!.map((line) => JSON.parse(line).number);
  expect(numbers).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8]);

  const record = JSON.parse((await sim.redis.hget(keys.sandbox(id), 'record'))!);
  const aged = JSON.stringify({ ...record, nextStep: MAX_STEPS + 1 });
  await sim.redis.hset(keys.sandbox(id), 'record', aged);
  await waitFor(() => add(id));
  await expect(sim.call('history.get', { id, step: 1 })).rejects.toThrow('has been forgotten');
  const { steps } = await sim.call('history.list', { id, limit: 2 });
  expect(steps.map(({ number }) => number)).toEqual([0, 2]);
});
