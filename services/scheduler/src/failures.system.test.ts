import { derivedId, hasCode, randomId, schedulerCalls } from '@offshoot/contracts';
import { untilAvailable } from '@offshoot/service';
import { fakeManifest, Simulation, waitFor, writeFormerRecords } from '@offshoot/testing';
import { test as base } from 'vitest';
import { keys } from './keys';
import { hold, verbsOf } from './test-rig';

// Each test has its own Redis, NATS and real replicas, among fake nodes. They mostly wait.
const LEASE_MS = 4000;
const MARGIN_MS = 2000;
const SHORT_LEASE = { OFFSHOOT_LEASE_MS: `${LEASE_MS}` };

type Rig = { sim: Simulation } & ReturnType<typeof verbsOf>;
const test = base.extend<{ open: (env?: NodeJS.ProcessEnv) => Promise<Rig> }>({
  // eslint-disable-next-line no-empty-pattern -- Vitest reads a fixture's needs from this pattern.
  async open({}, use) {
    let sim: Simulation | undefined;
    await use(async (env) => ({ sim: (sim = await Simulation.open(env)), ...verbsOf(sim) }));
    await sim?.close();
  },
}).concurrent;
const retried = <T>(call: () => Promise<T>) => untilAvailable(120_000, call);

test('each operation that a replica dies in is settled by another, and a retry has its result', async ({
  open,
  expect,
}) => {
  const { sim, create, list, becomes, hostsOf } = await open();
  const doomed = await sim.addReplica();
  const [node, drained] = [await sim.addNode(), await sim.addNode({ load: 4 })];
  const make = async () => (await create()).id;
  const ids = {
    pause: await make(),
    resume: await make(),
    delete: await make(),
    fork: await make(),
    checkpoint: await make(),
    snapshot: await make(),
    move: await make(),
  };
  for (const id of [ids.resume, ids.move]) await sim.call('sandbox.pause', { id });
  await sim.call('sandbox.resume', { id: ids.move, nodeId: drained.id });

  const key = (name: string) => derivedId('test', name);
  const operations = [
    () => create({}, key('create')),
    () => sim.call('sandbox.pause', { id: ids.pause, durable: true }, key('pause')),
    () => sim.call('sandbox.resume', { id: ids.resume }, key('resume')),
    () => sim.call('sandbox.delete', { id: ids.delete }, key('delete')),
    () => sim.call('sandbox.checkpoint', { id: ids.checkpoint }, key('checkpoint')),
    () => sim.call('sandbox.snapshot', { id: ids.snapshot, name: 'saved' }, key('snapshot')),
    () => sim.call('sandbox.fork', { id: ids.fork, count: 2 }, key('fork')),
    () => sim.call('node.drain', { id: drained.id }),
  ];
  const start = hold(node, 'start');
  const others = [
    ...(['pause', 'destroy', 'checkpoint', 'snapshot'] as const).map((verb) => hold(node, verb)),
    hold(drained, 'pause'),
  ];
  for (const operation of operations) operation().catch(() => undefined);
  await Promise.all([start.reached(4), ...others.map((each) => each.reached())]);
  await doomed.kill();
  for (const each of [start, ...others]) each.release();
  await sim.addReplica();

  // Nobody retries yet. The fork is undone, and the rest is completed.
  await becomes(ids.pause, { state: 'paused' });
  await becomes(ids.resume, { state: 'running' });
  await becomes(ids.move, { state: 'running', nodeId: node.id });
  await waitFor(async () => {
    const running = (await list()).filter(({ state }) => state === 'running').map(({ id }) => id);
    expect(running).toHaveLength(6);
    expect([...node.guests.keys()].sort()).toEqual(running.sort());
  });
  expect(await Promise.all(operations.map(retried as any))).toMatchObject([
    ...[
      { state: 'running', epoch: 1 },
      { durability: 'store' },
      { epoch: 2 },
      { state: 'deleted' },
    ],
    ...[
      { durability: 'node' },
      { name: 'saved' },
      { sandboxes: [{ state: 'running' }, { state: 'running' }] },
      { stayed: [] },
    ],
  ]);
  expect([node.guests.size, hostsOf(ids.delete)]).toEqual([8, []]);
});

test('a replica that stalls loses its turn, and undoes nothing when it wakes', async ({
  open,
  expect,
}) => {
  const { sim, create, get, becomes, hostsOf } = await open();
  const stalled = await sim.addReplica();
  const node = await sim.addNode();
  const { id } = await create();
  const pause = hold(node, 'pause');
  const pausing = sim.call('sandbox.pause', { id }).catch(() => undefined);
  await pause.reached();
  stalled.signal('SIGSTOP');
  pause.release();
  await sim.addReplica();
  // A request may go to the stalled replica, so this reads Redis.
  await waitFor(async () =>
    /"state":"paused"/.test((await sim.redis.hget(keys.sandbox(id), 'record'))!),
  );
  stalled.signal('SIGCONT');
  await pausing;
  const { snapshotId } = await becomes(id, { state: 'paused' });
  await sim.call('sandbox.resume', { id });
  expect(await get(id)).toMatchObject({ state: 'running', epoch: 2, snapshotId });
  expect([hostsOf(id), sim.catalogue.of(id).length]).toEqual([[node.id], 1]);
});

test('a silent node keeps its sandboxes for lease and margin, and is fenced when it returns', async ({
  open,
  expect,
}) => {
  const { sim, create, get, becomes, hostsOf } = await open(SHORT_LEASE);
  const first = await sim.addReplica();
  const cut = await sim.addNode();
  const [kept, deleted, stranded, stored] = [
    await create(),
    await create(),
    await create(),
    await create(),
  ];
  const recovering = await create({ onLost: 'recover' });
  const checkpoint = await sim.call('sandbox.checkpoint', { id: recovering.id, durable: true });
  await sim.call('sandbox.checkpoint', { id: recovering.id });
  await sim.call('sandbox.pause', { id: stranded.id });
  await sim.call('sandbox.pause', { id: stored.id, durable: true });
  const other = await sim.addNode();
  const lastBeatMs = Date.now();
  await cut.beat();
  await cut.leave();

  // A paused sandbox holds no lease.
  expect((await sim.call('sandbox.resume', { id: stored.id })).nodeId).toBe(other.id);
  await sim.call('sandbox.delete', { id: deleted.id });
  const lost = await becomes(kept.id, { state: 'lost', cause: 'node node-1 stopped answering' });
  const back = await becomes(recovering.id, { state: 'running', nodeId: other.id });
  expect(back).toMatchObject({
    snapshotId: checkpoint.snapshotId,
    recovery: { count: 1, cause: lost.cause },
  });
  for (const at of [lost.updatedAt, back.recovery!.at]) {
    expect(Date.parse(at) - lastBeatMs).toBeGreaterThanOrEqual(LEASE_MS + MARGIN_MS);
  }
  await becomes(stranded.id, {
    state: 'lost',
    cause: expect.stringContaining('before it had uploaded'),
  });

  // An outage of the scheduler does not bring a dead node back.
  await waitFor(async () => (await sim.redis.zscore(keys.agenda, `node ${cut.id}`)) === null);
  await first.kill();
  await sim.redis.hdel(keys.cluster, 'tickMs');
  await sim.addReplica();
  await expect(sim.call('sandbox.resume', { id: stranded.id })).rejects.toMatchObject({
    code: 'sandbox_lost',
  });

  await sim.join(cut);
  expect(await cut.confirm()).toEqual([kept.id]);
  expect(await get(kept.id)).toMatchObject({ state: 'running', epoch: 1, recovery: null });
  expect([hostsOf(recovering.id), hostsOf(deleted.id)]).toEqual([[other.id], []]);
  await becomes(stranded.id, { state: 'paused', cause: null });
});

test.for(['redis', 'nats'] as const)(
  '%s away for longer than a lease loses nothing',
  async (name, { open, expect }) => {
    const { sim, create, list, becomes } = await open(SHORT_LEASE);
    await sim.addReplica();
    const node = await sim.addNode();
    const [running, paused] = [await create({ onLost: 'recover' }), await create()];
    await sim.call('sandbox.checkpoint', { id: running.id, durable: true });
    await sim.call('sandbox.pause', { id: paused.id });
    const before = await list();
    await sim.servers[name].kill();
    const operationId = randomId();
    const untilMs = Date.now() + LEASE_MS + MARGIN_MS;
    await expect(create({}, operationId)).rejects.toSatisfy((error) =>
      hasCode(error, 'unavailable'),
    );
    await waitFor(() => Date.now() > untilMs);
    await sim.servers[name].restart();

    await retried(() => node.beat());
    expect(await retried(() => node.confirm())).toContain(running.id);
    const { id } = await retried(() => create({}, operationId));
    await becomes(id, { state: 'running' });
    expect((await list()).slice(0, 2)).toEqual(before);
    await waitFor(async () => (await sim.redis.llen(keys.outbox)) === 0);
  },
);

test('an emptied Redis is rebuilt from the store, and no sandbox then runs twice', async ({
  open,
  expect,
}) => {
  const { sim, create, get, becomes, hostsOf } = await open(SHORT_LEASE);
  await sim.addReplica();
  const cut = await sim.addNode();
  const hidden = await create({ onLost: 'recover' });
  const node = await sim.addNode();
  await sim.call('sandbox.checkpoint', { id: hidden.id, durable: true });
  cut.options.maxSandboxes = 1;
  await cut.beat();
  const [paused, resumed, unsaved] = [
    await create({ labels: { a: 'b' } }),
    await create(),
    await create(),
  ];
  for (const { id } of [paused, resumed]) await sim.call('sandbox.pause', { id, durable: true });
  for (const { id } of [hidden, paused, resumed]) await sim.catalogue.review(id);
  await sim.call('sandbox.resume', { id: resumed.id });
  await cut.leave();
  const emptiedMs = Date.now();
  await sim.redis.flushall();

  await becomes(paused.id, { state: 'paused', durability: 'store', labels: { a: 'b' } });
  await becomes(resumed.id, { state: 'running', epoch: 2, nodeId: node.id });
  await waitFor(() => hostsOf(unsaved.id).length === 0);
  await expect(get(unsaved.id)).rejects.toMatchObject({ code: 'not_found' });
  const { recovery } = await becomes(hidden.id, { state: 'running', nodeId: node.id });
  expect(Date.parse(recovery!.at) - emptiedMs).toBeGreaterThanOrEqual(LEASE_MS + MARGIN_MS);
  expect((await sim.call('sandbox.resume', { id: paused.id })).state).toBe('running');
  await sim.join(cut);
  expect(await cut.confirm()).toEqual([]);
});

test('a sandbox whose manifest is mended after a rebuild comes back', async ({ open, expect }) => {
  const { sim, create, get, becomes } = await open(SHORT_LEASE);
  await sim.addReplica();
  await sim.addNode();
  const { id } = await create();
  await sim.call('sandbox.pause', { id, durable: true });
  await sim.catalogue.review(id);
  const { entries } = sim.catalogue;
  const unreadable = [...entries];
  entries.clear();
  await sim.redis.flushall();
  await waitFor(() => expect(get(id)).rejects.toMatchObject({ code: 'not_found' }));
  for (const entry of unreadable) entries.set(...entry);
  await sim.catalogue.review(id);
  await becomes(id, { state: 'paused', durability: 'store' });
});

test('records with version 1 of the indexes open whole, and a later version is refused', async ({
  open,
  expect,
}) => {
  const { sim, list, becomes, hostsOf } = await open();
  const child = derivedId('forking', 'child 0');
  await writeFormerRecords(sim.redis, [
    { id: 'a-running', labels: { a: 'b' } },
    { id: 'b-overdue', timeoutMs: 1000, deadline: '2026-01-01T00:00:01.000Z' },
    { id: 'c-paused', state: 'paused', snapshotId: 'earlier', durability: 'node' },
    { id: 'd-pausing', state: 'pausing' },
    { id: 'e-lost', state: 'lost', cause: 'it crashed' },
    { id: child },
  ]);
  await sim.redis.hset(
    keys.forks,
    'forking',
    JSON.stringify({ version: 1, nodeId: 'node-1', count: 2 }),
  );
  sim.catalogue.entries.set('earlier', {
    manifest: fakeManifest({ id: 'earlier' }),
    stored: false,
  });
  const node = sim.makeNode();
  for (const id of ['a-running', 'b-overdue', 'd-pausing', child]) node.guests.set(id, 1);
  await Promise.all([sim.addReplica(), sim.addReplica()]);
  await sim.join(node);

  await waitFor(async () => {
    const states = (await list()).map(({ state }) => state);
    expect(states).toEqual(['running', 'paused', 'paused', 'running', 'lost']);
  });
  expect(hostsOf(child)).toEqual([]);
  await becomes('a-running', { labels: { a: 'b' }, onLost: 'keep', stored: null, sequence: 1 });
  expect((await sim.call('sandbox.pause', { id: 'c-paused', durable: true })).durability).toBe(
    'store',
  );
  await sim.call('sandbox.resume', { id: 'c-paused' });
  expect(node.starts).toEqual([{ sandboxId: 'c-paused', epoch: 2, snapshotId: 'earlier' }]);
  expect(await sim.bus.call(schedulerCalls.nodes, {})).toEqual([
    { id: node.id, silentSince: null },
  ]);

  await sim.redis.hset(keys.cluster, 'version', 3);
  await expect(sim.addReplica()).rejects.toThrow(/exited with 78.*needs a later release/s);
});

test('a Redis that could forget what it acknowledged is named in the log', async ({
  open,
  expect,
}) => {
  const { sim } = await open();
  const replica = await sim.addReplica();
  await waitFor(() => replica.log.includes('"ready"'));
  expect(replica.log).not.toContain('Redis');
  await sim.redis.config('SET', 'appendfsync', 'everysec');
  await sim.redis.client('KILL', 'TYPE', 'normal');
  await waitFor(() =>
    expect(replica.log).toMatch(/Redis can lose .*appendfsync.* is everysec, and must be always/),
  );
});

test('a guest whose change of policy was cut short is put back under the one in its record', async ({
  open,
  expect,
}) => {
  const { sim, create, get } = await open();
  const doomed = await sim.addReplica();
  const node = await sim.addNode();
  const { id } = await create({ network: { mode: 'off' } });
  const held = hold(node, 'confine');
  const opening = sim
    .call('sandbox.update', { id, network: { mode: 'internet' } })
    .catch(() => 'failed');
  await held.reached();
  await doomed.kill();
  held.release();
  await waitFor(() => node.confines.get(id)?.network.mode === 'internet');
  await sim.addReplica();
  await waitFor(() => node.confines.get(id)?.network.mode === 'off');
  expect([await opening, (await get(id)).network.mode]).toEqual(['failed', 'off']);
});
