import { OffshootError, schedulerCalls, type RequestOf } from '@offshoot/contracts';
import { untilAvailable } from '@offshoot/service';
import { waitFor, type Simulation } from '@offshoot/testing';
import { hold, test } from '../test-rig';

const createGroup = (
  sim: Simulation,
  count: number,
  more: Partial<RequestOf<'group.create'>> = {},
  key?: string,
) => sim.call('group.create', { count, ...(more.from ? {} : { template: 'base' }), ...more }, key);
const guests = (sim: Simulation) => sim.nodes.reduce((sum, node) => sum + node.guests.size, 0);
const templates = (sim: Simulation) =>
  [...sim.catalogue.entries.values()].filter(({ manifest }) => manifest.origin.kind === 'named');

test('a group of a thousand starts whole, over all nodes, and goes at once', async ({
  rig: { sim },
  expect,
}) => {
  for (let more = 0; more < 5; more++) await sim.addNode();
  const { id, members } = await createGroup(sim, 1000);
  expect(members.every(({ state }) => state === 'running')).toBe(true);
  expect(new Set(members.map(({ seed }) => seed)).size).toBe(1000);
  expect(Math.min(...sim.nodes.map((node) => node.guests.size))).toBeGreaterThan(100);
  await sim.call('group.delete', { id });
  expect(guests(sim)).toBe(0);
});

test('if one member cannot start, none is left, and a retry starts them all', async ({
  rig: { sim, node, create },
  expect,
}) => {
  const { id: from } = await create();
  let starts = 0;
  node.before.start = () =>
    ++starts === 7 && Promise.reject(new OffshootError('corrupt', 'a bad layer'));
  await expect(createGroup(sim, 10, { from }, 'key')).rejects.toThrow('a bad layer');
  expect([guests(sim), templates(sim), await sim.call('group.list', {})]).toEqual([
    1,
    [],
    { groups: [], next: null },
  ]);

  const group = await createGroup(sim, 10, { from }, 'key');
  expect(await createGroup(sim, 10, { from }, 'key')).toEqual(group);
  expect([guests(sim), templates(sim).length]).toEqual([11, 1]);
  await expect(createGroup(sim, 201)).rejects.toMatchObject({
    code: 'no_capacity',
    retryable: false,
  });
});

test('groups that compete for room take turns, through any replica, and hold none while they wait', async ({
  rig: { sim, node },
  expect,
}) => {
  await sim.addReplica();
  node.options.maxSandboxes = 50;
  await node.beat();
  const turns = [1, 2, 3, 4].map(async () => {
    const { id } = await createGroup(sim, 40, { queueMs: 600_000 });
    await expect(createGroup(sim, 11, { queueMs: 0 })).rejects.toThrow(
      'a group of 11 cannot start',
    );
    expect(guests(sim)).toBe(40);
    await sim.call('group.delete', { id });
  });
  await Promise.all(turns);
  expect(node.starts).toHaveLength(160);
});

test("a replica's death in a start leaves no member, and one in a delete finishes it", async ({
  rig: { sim, replica, node, create },
  expect,
}) => {
  const { id: from } = await create();
  const doomed = await createGroup(sim, 5, { from });
  const gates = [hold(node, 'start'), hold(node, 'destroy')];
  const starting = () => createGroup(sim, 5, { from }, 'key');
  for (const cut of [starting(), sim.call('group.delete', { id: doomed.id })])
    cut.catch(() => undefined);
  for (const gate of gates) await gate.reached();
  await replica.kill();
  for (const gate of gates) gate.release();
  await sim.addReplica();
  await waitFor(async () => {
    expect([guests(sim), templates(sim), (await sim.call('group.list', {})).groups]).toEqual([
      1,
      [],
      [],
    ]);
  });
  expect((await untilAvailable(60_000, starting)).members).toHaveLength(5);
});

test("after a node's death its untouched members go on elsewhere, from the group's step", async ({
  rig: { sim, node, create, becomes, get },
  expect,
}) => {
  const { id: from } = await create({ history: true });
  const { members } = await createGroup(sim, 2, { from, step: 0, history: false });
  const [fresh, used] = members.map(({ id }) => id);
  await sim.bus.call(schedulerCalls.engage, { project: 'default', id: used! });
  const other = await sim.addNode();
  await node.leave();

  await becomes(fresh!, {
    state: 'running',
    nodeId: other.id,
    group: { replaced: 0 },
    parentStep: 0,
  });
  await becomes(used!, { state: 'lost' });
  expect(other.starts.map(({ snapshotId }) => snapshotId)).toEqual([
    templates(sim)[0]!.manifest.id,
  ]);
  const [child] = (await sim.call('sandbox.fork', { id: fresh! })).sandboxes;
  expect(await get(child!.id)).toMatchObject({ group: null, deadline: expect.any(String) });
});
