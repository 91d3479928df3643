import { randomId, schedulerCalls, type RequestOf, type Sandbox } from '@offshoot/contracts';
import { Simulation, waitFor, type FakeNode } from '@offshoot/testing';
import { expect, test as base } from 'vitest';

/** Shorthands for the system tests. */
export function verbsOf(sim: Simulation) {
  const get = (id: string) => sim.call('sandbox.get', { id });
  return {
    get,
    create: (request: Partial<RequestOf<'sandbox.create'>> = {}, operationId?: string) =>
      sim.call('sandbox.create', { template: 'base', ...request }, operationId),
    list: async () => (await sim.call('sandbox.list', {})).sandboxes,
    /** Waits until the sandbox's record has these fields. */
    becomes: (id: string, fields: Partial<Record<keyof Sandbox, unknown>>) =>
      waitFor(async () => {
        const sandbox = await get(id);
        expect(sandbox).toMatchObject(fields);
        return sandbox;
      }),
    /** The nodes that have a guest of the sandbox. */
    hostsOf: (id: string) => sim.nodes.filter(({ guests }) => guests.has(id)).map(({ id }) => id),
  };
}

async function openRig() {
  const sim = await Simulation.open({ OFFSHOOT_LEASE_MS: '4000' });
  const [replica, node] = [await sim.addReplica(), await sim.addNode()];
  return {
    sim,
    replica,
    node,
    ...verbsOf(sim),
    steps: async (id: string) => (await sim.call('history.list', { id })).steps,
    add: (id: string, more: object = {}) =>
      sim.bus.call(schedulerCalls.addStep, {
        project: 'default',
        id,
        key: randomId(),
        command: null,
        sinceMs: 0,
        refusal: null,
        ...more,
      }),
    /** Its snapshots, oldest first. */
    held: (id: string) => sim.catalogue.of(id).map(({ manifest }) => manifest.id),
  };
}

/** Each such test has its own Redis, NATS and real replica, and one fake node. */
export const test = base.extend<{ rig: Awaited<ReturnType<typeof openRig>> }>({
  // eslint-disable-next-line no-empty-pattern -- Vitest reads a fixture's needs from this pattern.
  async rig({}, use) {
    const rig = await openRig();
    await use(rig);
    await rig.sim.close();
  },
}).concurrent;

/** Keeps a node's calls of one kind waiting, until `release`. */
export function hold(node: FakeNode, verb: keyof FakeNode['before']) {
  let open = () => {};
  const gate = new Promise<void>((resolve) => (open = resolve));
  let held = 0;
  node.before[verb] = () => (held++, gate);
  return {
    reached: (count = 1) => waitFor(() => held >= count),
    release() {
      delete node.before[verb];
      open();
    },
  };
}
