import { OffshootError, randomId, schedulerCalls, warmKeyOf } from '@offshoot/contracts';
import { fakeImage, fakeManifest, Simulation, waitFor, type FakeNode } from '@offshoot/testing';
import { afterAll, afterEach, describe, expect, test } from 'vitest';
import { keys } from './keys';
import { hold, verbsOf } from './test-rig';

// Two real replicas share the requests. The nodes and the catalogue are fakes.
const sim = await Simulation.open({ OFFSHOOT_TIMEOUT_SCALE: '3' });
await Promise.all([sim.addReplica(), sim.addReplica()]);
const { create, get, list, becomes, hostsOf } = verbsOf(sim);
const times = <T>(count: number, make: () => Promise<T>) =>
  Promise.all(Array.from({ length: count }, make));
const otherVmm = { ...fakeManifest().vmm, version: '9.0.0' };
const refusal = (code: OffshootError['code']) => () =>
  Promise.reject(new OffshootError(code, `fake ${code}`));
const queued = (count: number) =>
  waitFor(async () => (await sim.redis.zcard(keys.queue)) === count);

async function change(node: FakeNode, options: FakeNode['options']) {
  Object.assign(node.options, options);
  await node.beat();
}

afterEach(async () => {
  for (const { id } of await list()) await sim.call('sandbox.delete', { id });
  for (const node of sim.nodes) {
    node.options.state = 'down';
    await node.leave();
    await sim.join(node);
    await node.leave();
    await sim.call('node.remove', { id: node.id });
  }
  sim.nodes.length = 0;
  sim.catalogue.entries.clear();
  // Nothing is left but tombstones and the replicas' own keys.
  await waitFor(async () => {
    const left = await sim.redis.keys('scheduler:*');
    expect(left.filter((key) => !/:(sandbox:|replica:|cluster)/.test(key))).toEqual([]);
  });
});
afterAll(() => sim.close());

describe('placement', () => {
  test.each([
    ['more free memory', { memoryAvailableMib: 20_000 }, {}],
    ['less load', { load: 2 }, {}],
    ['more free disk', { diskAvailableMib: 500 }, {}],
    ['the image cached', {}, { warm: [warmKeyOf(fakeImage().layers[0]!.digest)] }],
    ['memory beyond its reserve', { reservedMemoryMib: 60_000 }, { load: 4 }],
    ['enough memory in all', { memoryTotalMib: 256 }, { load: 4 }],
  ])('prefers the node with %s', async (_, worse, better) => {
    await sim.addNode(worse);
    const { id } = await sim.addNode(better);
    expect(await create()).toMatchObject({ state: 'running', nodeId: id });
  });

  test('counts starts in flight on every replica, though no heartbeat shows them', async () => {
    const nodes = await times(3, () => sim.addNode({ maxSandboxes: 4, sandboxes: 0 }));
    const holds = nodes.map((node) => hold(node, 'start'));
    const creating = times(12, () => create({ queueMs: 60_000 }));
    await Promise.all(holds.map((each) => each.reached(4)));
    await expect(create({ queueMs: 0 })).rejects.toMatchObject({ code: 'no_capacity' });
    for (const each of holds) each.release();
    await creating;
    expect(nodes.map(({ guests }) => guests.size)).toEqual([4, 4, 4]);
  });

  test('goes on to another node when one refuses, and announces only the start', async () => {
    const [first, second] = [await sim.addNode(), await sim.addNode({ load: 1 })];
    const events: string[] = [];
    const listener = sim.bus.nats.subscribe('offshoot.events.>', {
      callback: (_, { subject }) => events.push(subject),
    });
    first.before.start = refusal('no_capacity');
    const { id, nodeId, epoch } = await create();
    expect({ nodeId, epoch }).toEqual({ nodeId: second.id, epoch: 2 });
    await waitFor(() => events.length > 0);
    listener.unsubscribe();
    expect(events[0]).toBe(`offshoot.events.v1.default.${id}.running`);
  });

  test('leaves nothing of a start that fails', async () => {
    (await sim.addNode()).before.start = refusal('corrupt');
    await expect(create()).rejects.toMatchObject({ code: 'corrupt' });
    expect(await list()).toEqual([]);
  });

  test.each(['has crashed', 'hangs'])(
    'passes over a node that %s since its last heartbeat',
    async (how) => {
      const origin = await sim.addNode();
      const { id } = await create();
      const other = await sim.addNode({ load: 4 });
      await sim.call('sandbox.pause', { id, durable: true });
      const hung = how === 'hangs' ? hold(origin, 'locate') : await origin.leave();
      const started = await Promise.all([sim.call('sandbox.resume', { id }), create()]);
      expect(started.map(({ nodeId }) => nodeId)).toEqual([other.id, other.id]);
      hung?.release();
    },
  );

  test('restores a snapshot only where it can run', async () => {
    const origin = await sim.addNode();
    const { id } = await create();
    await sim.call('sandbox.snapshot', { id, name: 'saved', durable: true });
    await sim.call('sandbox.pause', { id, durable: true });
    const unlike = await sim.addNode({ vmm: otherVmm });
    const like = await sim.addNode({ load: 4 });
    await expect(sim.call('sandbox.resume', { id, nodeId: unlike.id })).rejects.toMatchObject({
      code: 'incompatible',
      message: expect.stringContaining('qemu 9.0'),
    });
    await sim.call('node.drain', { id: origin.id });
    expect((await sim.call('sandbox.resume', { id })).nodeId).toBe(like.id);
    expect((await create({ template: 'saved' })).nodeId).toBe(like.id);
  });

  test('resumes on the origin unless a node is named, and refuses what no node could ever do', async () => {
    const origin = await sim.addNode();
    const { id } = await create();
    const other = await sim.addNode();
    await sim.call('sandbox.pause', { id });
    expect((await sim.call('sandbox.resume', { id })).nodeId).toBe(origin.id);
    await sim.call('sandbox.pause', { id });
    await expect(sim.call('sandbox.resume', { id, nodeId: 'none' })).rejects.toMatchObject({
      code: 'not_found',
    });
    expect((await sim.call('sandbox.resume', { id, nodeId: other.id })).nodeId).toBe(other.id);
    await expect(create({ memoryMib: 131_072 })).rejects.toMatchObject({
      code: 'no_capacity',
      retryable: false,
    });
  });

  test('keeps a fork by its parent, or spreads it evenly, with its parent’s policies', async () => {
    await times(3, () => sim.addNode());
    const { id, nodeId } = await create({ onLost: 'recover', checkpointEveryMs: 600_000 });
    const near = (await sim.call('sandbox.fork', { id, count: 3 })).sandboxes;
    expect(near).toMatchObject(
      Array(3).fill({ nodeId, onLost: 'recover', checkpointEveryMs: 600_000 }),
    );
    const policies = { onLost: 'keep', checkpointEveryMs: null } as const;
    const far = (await sim.call('sandbox.fork', { id, count: 6, spread: true, ...policies }))
      .sandboxes;
    expect(far).toMatchObject(Array(6).fill(policies));
    expect(sim.nodes.map((node) => far.filter(({ nodeId }) => nodeId === node.id).length)).toEqual([
      2, 2, 2,
    ]);
    await waitFor(() => sim.catalogue.entries.size === 0);
  });
});

describe('a full cluster', () => {
  test('queues to the deadline, then gives a retryable error', async () => {
    await sim.addNode({ maxSandboxes: 1 });
    await create();
    const began = performance.now();
    await expect(create({ queueMs: 400 })).rejects.toMatchObject({
      code: 'no_capacity',
      retryable: true,
      message: 'no node can take another sandbox now, after a wait of 0.4 s',
    });
    expect(performance.now() - began).toBeGreaterThan(400);
  });

  test('gives room to those that wait in the order that they came', async () => {
    const node = await sim.addNode({ maxSandboxes: 1 });
    let { id } = await create();
    const waiting = [];
    for (const place of [1, 2, 3]) {
      waiting.push(create({ queueMs: 120_000 }));
      await queued(place);
    }
    for (const next of waiting) {
      await sim.call('sandbox.delete', { id });
      await expect(create({ queueMs: 0 })).rejects.toMatchObject({ code: 'no_capacity' });
      ({ id } = await next);
      expect([...node.guests.keys()]).toEqual([id]);
    }
  });

  test('keeps no place for a replica that died', async () => {
    await sim.addNode({ maxSandboxes: 1 });
    await sim.redis.zadd(keys.queue, 0, 'dead-replica 1');
    expect((await create({ queueMs: 0 })).state).toBe('running');
  });

  test('starts a fork whole or not at all', async () => {
    const node = await sim.addNode({ maxSandboxes: 3 });
    const { id } = await create();
    const [request, operationId] = [{ id, count: 3, queueMs: 100 }, randomId()];
    await expect(sim.call('sandbox.fork', request, operationId)).rejects.toMatchObject({
      code: 'no_capacity',
    });
    expect([...node.guests.keys()]).toEqual([id]);
    expect(await list()).toHaveLength(1);
    await queued(0);
    await change(node, { maxSandboxes: 4 });
    expect((await sim.call('sandbox.fork', request, operationId)).sandboxes).toHaveLength(3);
  });
});

describe('replicas that race', () => {
  test('make one sandbox, and one set of children, of a request that is sent many times', async () => {
    const nodes = await times(2, () => sim.addNode());
    const [creation, forking] = [randomId(), randomId()];
    const made = await times(8, () => create({}, creation));
    const { id } = made[0]!;
    expect(made).toMatchObject(Array(8).fill({ id, state: 'running' }));
    const forks = await times(8, () => sim.call('sandbox.fork', { id, count: 3 }, forking));
    expect(new Set(forks.map(({ sandboxes }) => sandboxes.map(({ id }) => id).join())).size).toBe(
      1,
    );
    expect(nodes.flatMap(({ starts }) => starts)).toHaveLength(4);
  });

  test('never run one sandbox twice, and leave its record true', async () => {
    const nodes = await times(2, () => sim.addNode());
    const { id } = await create();
    const twice: string[] = [];
    for (const node of nodes)
      node.before.start = ({ sandboxId }) => twice.push(...hostsOf(sandboxId!));
    const moves = [
      () => sim.call('sandbox.pause', { id }),
      ...nodes.map((node) => () => sim.call('sandbox.resume', { id, nodeId: node.id })),
      () => sim.call('sandbox.checkpoint', { id }),
      () => sim.call('sandbox.pause', { id, durable: true }),
      () => sim.call('sandbox.fork', { id }),
      () => sim.catalogue.review(id),
    ];
    const refusals = new Set<string>();
    await Promise.all(
      moves.map(async (move) => {
        for (let n = 0; n < 12; n++) await move().catch(({ code }) => refusals.add(code));
      }),
    );
    expect([twice, [...refusals]]).toEqual([[], ['wrong_state']]);
    const { state, nodeId, snapshotId } = await get(id);
    expect(hostsOf(id)).toEqual(state === 'running' ? [nodeId] : []);
    expect(sim.catalogue.entries.has(snapshotId!)).toBe(true);
  });
});

describe('snapshots', () => {
  const kept = (id: string) => sim.catalogue.of(id).map(({ manifest }) => manifest.id);

  test('a durable pause waits for the upload, and a plain one learns of it later', async () => {
    const node = await sim.addNode();
    const [a, b] = await times(2, () => create());
    const upload = hold(node, 'awaitUpload');
    const pausing = sim.call('sandbox.pause', { id: a!.id, durable: true });
    await upload.reached();
    expect(await get(a!.id)).toMatchObject({ state: 'paused', durability: 'node', stored: null });
    upload.release();
    const { snapshotId } = await get(a!.id);
    expect(await pausing).toMatchObject({ durability: 'store', stored: { snapshotId } });

    const plain = await sim.call('sandbox.pause', { id: b!.id });
    expect(plain.durability).toBe('node');
    sim.catalogue.get(plain.snapshotId!).stored = true;
    await sim.catalogue.review(b!.id);
    await becomes(b!.id, { durability: 'store' });
  });

  test('a review keeps the stored one, one on its way and the latest, and nothing after a delete', async () => {
    await sim.addNode();
    const { id } = await create();
    const ids = [];
    for (const durable of [true, false, false, false]) {
      ids.push((await sim.call('sandbox.checkpoint', { id, durable })).snapshotId!);
    }
    await sim.catalogue.review(id);
    expect(kept(id)).toEqual([ids[0], ids[1], ids[3]]);
    sim.catalogue.get(ids[3]!).stored = true;
    await waitFor(async () => !(await sim.catalogue.review(id)).again);
    expect(kept(id)).toEqual([ids[3]]);
    await sim.call('sandbox.delete', { id });
    await sim.catalogue.review(id);
    expect(kept(id)).toEqual([]);
  });

  test('a review spares a pause that children are starting from', async () => {
    const node = await sim.addNode();
    const { id } = await create();
    await sim.call('sandbox.pause', { id });
    const start = hold(node, 'start');
    const forking = sim.call('sandbox.fork', { id });
    await start.reached();
    await sim.call('sandbox.delete', { id });
    expect(await sim.catalogue.review(id)).toMatchObject({ discard: [], again: true });
    start.release();
    await forking;
    expect((await sim.catalogue.review(id)).discard).toHaveLength(1);
  });

  test('a checkpoint whose answer was lost counts once it is stored', async () => {
    const node = await sim.addNode();
    const { id } = await create();
    let snapshotId = '';
    node.before.checkpoint = (request: any) => (
      ({ snapshotId } = request),
      refusal('unavailable')()
    );
    await expect(sim.call('sandbox.checkpoint', { id })).rejects.toMatchObject({
      code: 'unavailable',
    });
    const origin = { kind: 'checkpoint', project: 'default', sandboxId: id, epoch: 1 } as const;
    sim.catalogue.entries.set(snapshotId, {
      manifest: fakeManifest({ id: snapshotId, origin }),
      stored: true,
    });
    await waitFor(async () => !(await sim.catalogue.review(id)).again);
    expect(await get(id)).toMatchObject({ snapshotId, durability: 'store' });
  });

  test('periodic checkpoints go on past a failure, and move no deadline', async () => {
    const node = await sim.addNode();
    node.before.checkpoint = () => (delete node.before.checkpoint, refusal('unavailable')());
    const { id, deadline } = await create({ checkpointEveryMs: 1000 });
    await waitFor(() => kept(id).length >= 2);
    expect(await get(id)).toMatchObject({ state: 'running', deadline, durability: 'node' });
  });
});

describe('a guest that dies', () => {
  test('is lost until its owner recovers it', async () => {
    const node = await sim.addNode();
    const { id } = await create();
    const { snapshotId } = await sim.call('sandbox.checkpoint', { id });
    await node.crashGuest(id);
    expect(await get(id)).toMatchObject({ state: 'lost', cause: 'its VMM crashed' });
    await expect(sim.call('sandbox.resume', { id })).rejects.toMatchObject({
      code: 'sandbox_lost',
    });
    const { recovery } = await sim.call('sandbox.resume', { id, recover: true });
    expect(recovery).toMatchObject({ count: 1, cause: 'its VMM crashed' });
    expect(node.starts.at(-1)).toEqual({ sandboxId: id, epoch: 2, snapshotId });
  });

  test('comes back by its policy, from the stored checkpoint if the latest is gone', async () => {
    const node = await sim.addNode();
    const { id } = await create({ onLost: 'recover' });
    const { stored } = await sim.call('sandbox.checkpoint', { id, durable: true });
    sim.catalogue.entries.delete((await sim.call('sandbox.checkpoint', { id })).snapshotId!);
    await node.crashGuest(id);
    const recovery = { count: 1, capturedAt: stored!.capturedAt };
    await becomes(id, { state: 'running', snapshotId: stored!.snapshotId, recovery });
  });

  test('says why it cannot come back', async () => {
    const node = await sim.addNode();
    const { id } = await create({ onLost: 'recover' });
    await node.crashGuest(id);
    expect((await get(id)).cause).toBe(
      'its VMM crashed; it has no pause or checkpoint to recover from',
    );
  });
});

describe('a drain', () => {
  test('moves running sandboxes with their deadlines, uploads the rest, and keeps the node empty', async () => {
    const from = await sim.addNode();
    const [paused, ...running] = await times(6, () => create());
    await sim.call('sandbox.pause', { id: paused!.id });
    const to = await sim.addNode({ load: 4 });
    const { moved, ...rest } = await sim.call('node.drain', { id: from.id });
    expect(rest).toMatchObject({
      stayed: [],
      uploaded: true,
      node: { state: 'draining', sandboxes: 0 },
    });
    expect(moved).toHaveLength(5);
    for (const { id, deadline } of running) {
      expect(await get(id)).toMatchObject({
        state: 'running',
        nodeId: to.id,
        deadline,
        cause: null,
        recovery: null,
      });
    }
    expect(sim.catalogue.of(paused!.id)).toMatchObject([{ stored: true }]);
    expect((await create()).nodeId).toBe(to.id);
    await expect(sim.call('node.remove', { id: from.id })).rejects.toMatchObject({
      code: 'wrong_state',
    });
    await sim.call('node.undrain', { id: from.id });
    expect((await create()).nodeId).toBe(from.id);
  });

  test('looks to the gateway as if the sandbox never stopped', async () => {
    const from = await sim.addNode();
    const { id } = await create();
    const to = await sim.addNode();
    const pause = hold(from, 'pause');
    const draining = sim.call('node.drain', { id: from.id });
    await pause.reached();
    const locating = times(4, () =>
      sim.bus.call(schedulerCalls.locate, { project: 'default', id, verify: true }),
    );
    pause.release();
    expect(await locating).toMatchObject(
      Array(4).fill({ sandbox: { state: 'running', nodeId: to.id }, rewoundMsAgo: null }),
    );
    await draining;
  });

  test.each(['no_capacity', 'corrupt'] as const)(
    'leaves running what the other node answers with %s',
    async (code) => {
      const from = await sim.addNode();
      const { id } = await create();
      await expect(sim.call('node.drain', { id: from.id })).rejects.toMatchObject({
        code: 'no_capacity',
        retryable: false,
      });
      (await sim.addNode()).before.start = refusal(code);
      expect(await sim.call('node.drain', { id: from.id })).toMatchObject({
        moved: [],
        stayed: [{ id }],
      });
      expect(await get(id)).toMatchObject({ state: 'running', nodeId: from.id });
    },
  );
});
