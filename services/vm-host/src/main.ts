import { resolve } from 'node:path';
import { randomId, vmHostCalls, type Heartbeat, type NodeStatus } from '@offshoot/contracts';
import { runService } from '@offshoot/service';
import { serveImageWork } from './boot/serve';
import { Capacity, hostLoad, hostMemory } from './capacity';
import { Catalogue } from './catalogue';
import { guestAccess } from './guest/access';
import { guestHandlers } from './guest/handlers';
import { serveStreams } from './guest/stream-routes';
import { Lifecycle } from './lifecycle';
import { measureNode } from './measures';
import { openHost } from './open-host';
import { Reporter } from './reporter';
import { Roster } from './roster';
import { settings as schema } from './settings';
import { serveSharing } from './sharing';
import { WarmImages } from './warm-images';

await runService('vm-host', schema, async (context) => {
  const { settings, log, bus, app, server, url } = context;
  const { OFFSHOOT_NODE_ID: nodeId, OFFSHOOT_CLUSTER_TOKEN: clusterToken } = settings;
  const nodeDir = resolve(settings.OFFSHOOT_NODE_DIR);
  const opened = await openHost(context, nodeDir);
  const { host, selection, snapshots, cache } = opened;

  const reporter = new Reporter(bus, log);
  const roster = new Roster(log, reporter.report);
  const catalogue = new Catalogue(bus, snapshots, log);
  const capacity = new Capacity(
    settings.OFFSHOOT_MAX_SANDBOXES,
    settings.OFFSHOOT_RESERVED_MEMORY_MIB,
  );
  const imageWork = serveImageWork(context, opened, (shape, start) =>
    capacity.admit(shape, roster.size, start),
  );
  const { bootSnapshots } = imageWork;
  const sharing = serveSharing(context, opened, (key) => bootSnapshots.find(key));
  const warmImages = new WarmImages();
  const lifecycle = new Lifecycle({
    host,
    nodeDir,
    roster,
    capacity,
    snapshots,
    bootSnapshots,
    catalogue,
    sharing,
    warmImages,
  });

  const done = () => ({});
  const calls = vmHostCalls;
  bus.serve(calls.start, (request) => lifecycle.start(request).then(done), nodeId);
  bus.serve(calls.pause, (lease) => lifecycle.pause(lease), nodeId);
  bus.serve(calls.snapshot, (r) => lifecycle.snapshot(r, r.snapshotId, r.name).then(done), nodeId);
  bus.serve(calls.forkPoint, (r) => lifecycle.forkPoint(r, r.snapshotId).then(done), nodeId);
  bus.serve(calls.checkpoint, (r) => lifecycle.checkpoint(r, r.snapshotId), nodeId);
  bus.serve(calls.destroy, (lease) => lifecycle.destroy(lease).then(done), nodeId);
  bus.serve(calls.status, (lease) => lifecycle.status(lease), nodeId);
  const leases = () => roster.all().map(({ sandboxId, epoch }) => ({ sandboxId, epoch }));
  bus.serve(calls.leases, leases, nodeId);
  const access = guestAccess(roster);
  bus.serveOperations('vm-host', guestHandlers(access), nodeId);
  serveStreams({ app, server, access, clusterToken, log });

  const incarnation = randomId();
  const describe = (state: NodeStatus['state']): Heartbeat => ({
    incarnation,
    url,
    warm: warmImages.keys(),
    reservedMemoryMib: settings.OFFSHOOT_RESERVED_MEMORY_MIB,
    status: {
      id: nodeId,
      pid: process.pid,
      state,
      vmm: host.vmm,
      frontEnd: selection.frontEnd,
      reason: selection.reason,
      sandboxes: roster.size,
      maxSandboxes: capacity.maxSandboxes,
      ...hostMemory(),
      load: hostLoad(),
      ...sharing.status(),
    },
  });
  measureNode(() => describe('ready').status, cache);
  const loseAll = (cause: string) => Promise.all(roster.all().map((t) => roster.lose(t, cause)));

  let stopping = false;
  void host.blockd.exited.then(async (cause) => {
    if (stopping) return;
    // No guest can go on without its disk. A new process brings a new blockd.
    lifecycle.draining = true;
    await loseAll(`the node's blockd ended: ${cause}`);
    await Promise.all([host.pool.close(), imageWork.close(false)]);
    await reporter.stop(describe('down'));
    throw new Error(`blockd ended: ${cause}`);
  });
  await reporter.start(() => describe(lifecycle.draining ? 'draining' : 'ready'));

  return {
    async drain() {
      const pausing = lifecycle.pauseAll(reporter.report);
      reporter.soon();
      const [{ length: failed }] = await Promise.all([
        pausing,
        host.pool.close(),
        imageWork.close(true),
      ]);
      await loseAll('its node stopped, and could not pause it first');
      await sharing.drain();
      await reporter.stop(describe('down'));
      if (failed > 0) throw new Error(`${failed} sandboxes could not be paused, and are lost`);
    },
    async stop() {
      stopping = true;
      await Promise.all([catalogue.stop(), sharing.stop()]);
      await host.layers.deleted();
      await host.blockd.stop();
      await cache.close();
    },
  };
});
