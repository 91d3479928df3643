import { schedulerCalls } from '@offshoot/contracts';
import type { Simulation } from '@offshoot/testing';
import { test } from './test-rig';

const park = (sim: Simulation, sandboxId: string, epoch = 1) =>
  sim.bus.call(schedulerCalls.park, { sandboxId, epoch, cause: 'it was idle' });

test('a parked sandbox keeps its deadline, through a failed wake too, and meets it', async ({
  rig: { sim, node, create, get, becomes },
  expect,
}) => {
  const { id, deadline } = await create({ diskOnlyOnTimeout: true });
  await park(sim, id, 7);
  expect(await get(id)).toMatchObject({ state: 'running', parked: false });
  await park(sim, id);
  node.before.start = () => Promise.reject(new Error('it broke'));
  await expect(sim.call('sandbox.resume', { id })).rejects.toMatchObject({ code: 'internal' });
  expect(await get(id)).toMatchObject({ state: 'paused', parked: true, deadline });
  delete node.before.start;
  const { epoch, ...woken } = await sim.call('sandbox.resume', { id });
  expect(woken).toMatchObject({ parked: false, deadline });

  await park(sim, id, epoch);
  const pauses: unknown[] = [];
  node.before.pause = (request) => void pauses.push(request);
  await sim.call('sandbox.timeout', { id, timeoutMs: 1 });
  await becomes(id, {
    state: 'paused',
    parked: false,
    deadline: null,
    cause: 'its timeout passed',
  });
  expect(pauses).toMatchObject([{ diskOnly: true }]);
});

test('a parked sandbox whose node dies before the upload recovers as a running one would', async ({
  rig: { sim, node, create, becomes },
}) => {
  const { id, deadline } = await create({ onLost: 'recover' });
  await sim.call('sandbox.checkpoint', { id, durable: true });
  await park(sim, id);
  const other = await sim.addNode();
  await node.leave();
  await becomes(id, { state: 'running', nodeId: other.id, deadline, recovery: { count: 1 } });
});
