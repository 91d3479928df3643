import type { Bus } from '@offshoot/bus';
import { vmHostCalls } from '@offshoot/contracts';
import { Lifecycle } from './lifecycle';
import { Roster } from './roster';

/** Serves the scheduler's calls to this node. */
export function serveLifecycle(
  bus: Bus,
  lifecycle: Lifecycle,
  roster: Roster,
  nodeId: string,
): void {
  const calls = vmHostCalls;
  bus.serveAction(calls.start, (request) => lifecycle.start(request), nodeId);
  bus.serve(
    calls.pause,
    ({ diskOnly, ifIdle, ...lease }) => lifecycle.pause(lease, { diskOnly, ifIdle }),
    nodeId,
  );
  bus.serveAction(calls.confine, (r) => lifecycle.confine(r, r.confines, r.sequence), nodeId);
  bus.serve(calls.exportVolume, (r) => lifecycle.exportVolume(r, r.name), nodeId);
  bus.serveAction(calls.snapshot, (r) => lifecycle.snapshot(r, r.snapshotId, r.name), nodeId);
  bus.serveAction(calls.forkPoint, (r) => lifecycle.forkPoint(r, r.snapshotId), nodeId);
  bus.serve(calls.checkpoint, (r) => lifecycle.checkpoint(r, r.snapshotId), nodeId);
  bus.serveAction(calls.destroy, (lease) => lifecycle.destroy(lease), nodeId);
  bus.serve(calls.status, (lease) => lifecycle.status(lease), nodeId);
  const leases = () => roster.all().map(({ sandboxId, epoch }) => ({ sandboxId, epoch }));
  bus.serve(calls.leases, leases, nodeId);
}
