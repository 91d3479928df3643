import type { RequestOf, Sandbox } from '@offshoot/contracts';
import { waitFor, type FakeNode, type Simulation } from '@offshoot/testing';
import { expect } from 'vitest';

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
