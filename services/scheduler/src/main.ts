import { nodeStatus, schedulerCalls, stateError } from '@offshoot/contracts';
import { Locks, openRedis } from '@offshoot/redis';
import { runService, untilAvailable, wholeNumber } from '@offshoot/service';
import { gauge } from '@offshoot/telemetry';
import { z } from 'zod';
import { Agenda } from './agenda';
import { create } from './births';
import { checkpoint, snapshot } from './captures';
import { update } from './confine';
import { remove } from './deletion';
import { drain, removeNode, undrain } from './drain';
import { fork } from './fork';
import { createGroup } from './groups/create';
import { Groups } from './groups/groups';
import { Line } from './groups/line';
import { engage, withMembers } from './groups/members';
import { deleteGroup, requireThere, updateGroup } from './groups/tend';
import { Heartbeats } from './heartbeats';
import { addStep } from './history/add-step';
import { exportSteps, getStep, listSteps } from './history/reading';
import { rewind } from './history/rewind';
import { Steps } from './history/steps';
import { keys } from './keys';
import { Knocks } from './knocks';
import { limitsFor } from './limits';
import { locate, peek } from './locate';
import { Mounts } from './mounts';
import { Nodes } from './nodes';
import { OpenForks } from './open-forks';
import { startOutbox } from './outbox';
import { park, woken } from './parking';
import { watchPersistence } from './persistence';
import { Placer } from './placer';
import { setPort } from './ports';
import { Queue } from './queue';
import { Quotas } from './quotas';
import { Rebuild } from './rebuild';
import { confirm } from './reconcile';
import { Records } from './records';
import { Replica } from './replica';
import { resume } from './resume';
import { review } from './review';
import { Samples } from './samples';
import { Scripts } from './scripts';
import { Settler } from './settler';
import { pause, pauseProject, setTimeout } from './transitions';
import { upgrade } from './upgrade';
import { Upkeep } from './upkeep';
import { createVolume, deleteVolume, getVolume, listVolumes } from './volumes';

const schema = z.object({
  OFFSHOOT_REDIS_URL: z.url({ protocol: /^rediss?$/ }),
  /** A node that is silent for this long freezes its guests, and soon after they are lost. */
  OFFSHOOT_LEASE_MS: wholeNumber(3000, 24 * 3600_000).default(120_000),
  /** Once this many nodes have reported after a rebuild, no unheard one is waited for. */
  OFFSHOOT_CLUSTER_NODES: wholeNumber(0, 1_000_000).optional(),
});

await runService('scheduler', schema, async ({ settings, bus, log }) => {
  const scale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const limits = limitsFor(settings.OFFSHOOT_LEASE_MS, scale);
  const redis = await openRedis(settings.OFFSHOOT_REDIS_URL, scale, log);
  await watchPersistence(redis, log);
  const scripts = new Scripts(redis, limits);
  const locks = new Locks(redis, keys.locks, limits.presenceMs);
  const heartbeats = new Heartbeats(scripts);
  await untilAvailable(Infinity, () => upgrade(scripts, heartbeats));
  const outbox = await startOutbox(redis, bus, log);
  const replica = new Replica(scripts);
  await replica.start(bus, log);

  const records = new Records(scripts, replica, () => outbox.nudge());
  const nodes = new Nodes(scripts);
  const settler = new Settler(bus, records, nodes, log);
  const placer = new Placer(bus, records, nodes, settler, new Knocks(bus, limits.outageMs));
  const queue = new Queue(scripts, replica);
  const forks = new OpenForks(scripts, replica);
  const base = { bus, log, limits, records, nodes, steps: new Steps(scripts) };
  const rebuild = new Rebuild(base, scripts, locks, settings.OFFSHOOT_CLUSTER_NODES || undefined);
  const [quotas, mounts, samples] = [
    new Quotas(scripts),
    new Mounts(scripts),
    new Samples(scripts),
  ];
  const [groups, line] = [new Groups(scripts), new Line(scripts, replica)];
  const parts = { ...base, settler, placer, queue, forks, rebuild, quotas, mounts, groups, line };
  const upkeep = new Upkeep(parts, new Agenda(scripts), heartbeats, locks);
  gauge('offshoot.scheduler.queued', 'Starts that wait for room', () => queue.waiting);
  gauge('offshoot.scheduler.nodes', 'Nodes, by state', async () => {
    const states = (await nodes.census()).map(({ status }) => status.state);
    return nodeStatus.shape.state.options.map(
      (state) => [states.filter((each) => each === state).length, { state }] as const,
    );
  });
  gauge('offshoot.scheduler.guests', 'Sandboxes that have a guest, or are getting one', async () =>
    (await nodes.census()).reduce((sum, { guests }) => sum + guests, 0),
  );
  gauge('offshoot.scheduler.jobs', 'Jobs of upkeep in progress', () => upkeep.jobs);

  bus.serveOperations('scheduler', {
    'sandbox.create': (request, caller) => create(parts, request, caller),
    'sandbox.pause': (request, caller) => pause(parts, request, caller),
    'sandbox.resume': (request, caller) => resume(parts, request, caller),
    'sandbox.timeout': (request, caller) => setTimeout(parts, request, caller),
    'sandbox.delete': (request, caller) => remove(parts, request, caller),
    'sandbox.snapshot': (request, caller) => snapshot(parts, request, caller),
    'sandbox.checkpoint': (request, caller) => checkpoint(parts, request, caller),
    'sandbox.fork': async (request, caller) => ({ sandboxes: await fork(parts, request, caller) }),
    'sandbox.list': (request, { project }) => records.list(project, request),
    async 'sandbox.get'({ id }, { project }) {
      const { sandbox } = await records.get(project, id);
      if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
      return sandbox;
    },
    'sandbox.rewind': (request, caller) => rewind(parts, request, caller),
    'history.list': (request, { project }) => listSteps(parts, project, request),
    'history.get': (request, { project }) => getStep(parts, project, request),
    'history.export': (request, { project }) => exportSteps(parts, project, request),
    'group.create': (request, caller) => createGroup(parts, request, caller),
    'group.list': (request, { project }) => groups.list(project, request),
    'group.update': (request, caller) => updateGroup(parts, request, caller),
    'group.delete': ({ id }, caller) => deleteGroup(parts, id, caller),
    async 'group.get'({ id }, { project }) {
      const { group } = await groups.get(project, id);
      requireThere(group);
      return withMembers(parts, group);
    },
    'sandbox.update': (request, caller) => update(parts, request, caller),
    async 'sandbox.metrics'({ id, from }, { project }) {
      const { sandbox } = await records.get(project, id);
      if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
      return { samples: await samples.of(id, from) };
    },
    'volume.create': (request, caller) => createVolume(parts, request, caller),
    'volume.get': ({ name }, { project }) => getVolume(parts, project, name),
    'volume.list': (request, { project }) => listVolumes(parts, project, request),
    'volume.delete': ({ name }, { project }) => deleteVolume(parts, project, name),
    'port.set': (request, caller) => setPort(parts, request, caller),
    'node.list': async () => ({ nodes: (await nodes.all()).map(({ status }) => status) }),
    'node.drain': ({ id }) => drain(parts, id),
    'node.undrain': ({ id }) => undrain(parts, id),
    'node.remove': ({ id }) => removeNode(parts, id),
  });
  bus.serve(schedulerCalls.heartbeat, (beat) =>
    upkeep.hear(beat).then(() => ({ leaseMs: limits.leaseMs })),
  );
  bus.serve(schedulerCalls.confirm, async ({ nodeId, leases }) => ({
    kept: await confirm(parts, nodeId, leases),
  }));
  bus.serve(schedulerCalls.nodes, async () => {
    await rebuild.nodesHeard();
    return (await nodes.all()).map(({ id, silent, unheard, status, seenMs }) => {
      const down = unheard ? silent : status.state === 'down';
      return { id, silentSince: down ? new Date(seenMs).toISOString() : null };
    });
  });
  bus.serve(schedulerCalls.pulse, async () => ({
    beganAt: new Date(await rebuild.beganMs()).toISOString(),
    silent: (await nodes.census())
      .filter(({ unheard }) => unheard)
      .map(({ id, seenMs }) => ({ nodeId: id, lastHeardAt: new Date(seenMs).toISOString() })),
  }));
  bus.serve(schedulerCalls.inUse, ({ project }) => parts.quotas.inUse(project));
  bus.serve(schedulerCalls.pauseProject, async ({ project, cause }) => ({
    paused: await pauseProject(parts, project, cause),
  }));
  bus.serve(schedulerCalls.samples, (taken) => samples.add(taken).then(() => ({})));
  bus.serve(schedulerCalls.peek, ({ id }) => peek(parts, id));
  bus.serve(schedulerCalls.review, (request) => review(parts, request));
  bus.serve(schedulerCalls.addStep, (request) => addStep(parts, request));
  bus.serve(schedulerCalls.park, ({ sandboxId, cause, epoch }) =>
    park(parts, sandboxId, cause, epoch).then(() => ({})),
  );
  bus.serve(schedulerCalls.woken, (leases) => woken(parts, leases));
  bus.serve(schedulerCalls.engage, ({ project, id }) => engage(parts, project, id));
  bus.serve(schedulerCalls.pickNode, () => placer.pickForErrand());
  bus.serve(schedulerCalls.changed, ({ sandboxId }) => settler.check(sandboxId).then(() => ({})));
  bus.serve(schedulerCalls.locate, (request) => locate(parts, request));

  return {
    ready: () => redis.status === 'ready',
    drain() {
      queue.close();
      return upkeep.stop();
    },
    async stop() {
      await Promise.all([outbox.stop(), replica.stop()]);
      redis.disconnect();
    },
  };
});
