import { schedulerCalls } from '@offshoot/contracts';
import { engage } from './groups/members';
import { addStep } from './history/add-step';
import { locate, peek } from './locate';
import { park, woken } from './parking';
import type { Parts } from './parts';
import { confirm } from './reconcile';
import { review } from './review';
import { pauseProject } from './transitions';
import { Upkeep } from './upkeep';

/** Serves the calls of nodes and of the other services. */
export function serveCalls(parts: Parts, upkeep: Upkeep): void {
  const { bus, limits, nodes, rebuild, samples, placer, settler } = parts;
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
  bus.serveAction(schedulerCalls.samples, (taken) => samples.add(taken));
  bus.serve(schedulerCalls.peek, ({ id }) => peek(parts, id));
  bus.serve(schedulerCalls.review, (request) => review(parts, request));
  bus.serve(schedulerCalls.addStep, (request) => addStep(parts, request));
  bus.serveAction(schedulerCalls.park, ({ sandboxId, cause, epoch }) =>
    park(parts, sandboxId, cause, epoch),
  );
  bus.serve(schedulerCalls.woken, (leases) => woken(parts, leases));
  bus.serve(schedulerCalls.engage, ({ project, id }) => engage(parts, project, id));
  bus.serve(schedulerCalls.pickNode, () => placer.pickForErrand());
  bus.serveAction(schedulerCalls.changed, ({ sandboxId }) => settler.check(sandboxId));
  bus.serve(schedulerCalls.locate, (request) => locate(parts, request));
}
