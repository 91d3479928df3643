import { schedulerCalls, stateError } from '@offshoot/contracts';
import { openRedis } from '@offshoot/redis';
import { runService, wholeNumber } from '@offshoot/service';
import { z } from 'zod';
import { create } from './births';
import { snapshot } from './captures';
import { fork } from './fork';
import { Nodes, SUSPECT_MS } from './nodes';
import { startOutbox } from './outbox';
import { Records } from './records';
import { Settler } from './settler';
import { pause, remove, resume, setTimeout } from './transitions';
import { Upkeep } from './upkeep';

const schema = z.object({
  OFFSHOOT_REDIS_URL: z.url({ protocol: /^rediss?$/ }),
  /** A node that is silent for this long is dead, and its running sandboxes are lost. */
  OFFSHOOT_LEASE_MS: wholeNumber(3000, 24 * 3600_000).default(120_000),
});

await runService('scheduler', schema, async ({ settings, bus, log }) => {
  const scale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const redis = await openRedis(settings.OFFSHOOT_REDIS_URL, scale, log);
  const outbox = await startOutbox(redis, bus, log);
  const records = new Records(redis, () => outbox.soon());
  const limits = { leaseMs: settings.OFFSHOOT_LEASE_MS * scale, suspectMs: SUSPECT_MS * scale };
  const nodes = new Nodes(redis, limits);
  await nodes.load();
  const settler = new Settler(bus, records, nodes, log);
  const parts = { bus, records, nodes, settler };
  const upkeep = new Upkeep(parts, log);

  bus.serveOperations('scheduler', {
    'sandbox.create': (request, caller) => create(parts, request, caller),
    'sandbox.pause': (request, caller) => pause(parts, request, caller),
    'sandbox.resume': (request, caller) => resume(parts, request, caller),
    'sandbox.timeout': (request, caller) => setTimeout(parts, request, caller),
    'sandbox.delete': (request, caller) => remove(parts, request, caller),
    'sandbox.snapshot': (request, caller) => snapshot(parts, request, caller),
    'sandbox.fork': async (request, caller) => ({ sandboxes: await fork(parts, request, caller) }),
    'sandbox.list': (request, { project }) => records.list(project, request),
    'node.list': () => ({ nodes: nodes.list() }),
    async 'sandbox.get'({ id }, { project }) {
      const { sandbox } = await records.get(project, id);
      if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
      return sandbox;
    },
  });
  bus.serve(schedulerCalls.heartbeat, (beat) =>
    upkeep.hear(beat).then(() => ({ leaseMs: limits.leaseMs })),
  );
  bus.serve(schedulerCalls.pickNode, () => nodes.pickForErrand());
  bus.serve(schedulerCalls.changed, ({ sandboxId }) => settler.check(sandboxId).then(() => ({})));
  bus.serve(schedulerCalls.locate, async ({ project, id, verify }) => {
    const read = () => records.get(project, id);
    const { sandbox, rewoundAt } = verify
      ? await settler.turns.run(id, async () => settler.settle(await read()))
      : await read();
    const rewoundMsAgo = rewoundAt === null ? null : Date.now() - Date.parse(rewoundAt);
    return { sandbox, nodeUrl: nodes.urlOf(sandbox.nodeId), rewoundMsAgo };
  });

  return {
    ready: () => redis.status === 'ready',
    drain: () => upkeep.stop(),
    async stop() {
      await outbox.stop();
      redis.disconnect();
    },
  };
});
