import { resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { gatewayCalls, randomId, type Heartbeat, type NodeStatus } from '@offshoot/contracts';
import { repeat, runService } from '@offshoot/service';
import { serveImageWork } from './boot/serve';
import { Capacity, hostLoad, hostMemory, memoryShortage } from './capacity';
import { Catalogue } from './catalogue';
import { serveGuests } from './guest/serve';
import { parkIdle, trimQuiet } from './idle';
import { Fencing } from './lease/fencing';
import { Lifecycle } from './lifecycle';
import { measureNode } from './measures';
import { openHost } from './open-host';
import { Berths } from './pool/berths';
import { measurePool } from './pool/measures';
import { WarmGuests } from './pool/warm-guests';
import { Reporter } from './reporter';
import { gone, Roster } from './roster';
import { Sampler } from './sampler';
import { serveLifecycle } from './serve-lifecycle';
import { settings as schema } from './settings';
import { serveSharing } from './sharing';
import { Volumes } from './volumes';
import { WarmImages } from './warm-images';

/** After blockd's end, what cannot be cleared up in this time is left to the next process. */
const LAST_WORDS_MS = 30_000;

await runService('vm-host', schema, async (context) => {
  const { settings, log, bus, url } = context;
  const { OFFSHOOT_NODE_ID: nodeId } = settings;
  const nodeDir = resolve(settings.OFFSHOOT_NODE_DIR);
  // From here on the node has processes that would outlive this one, so a stop must be in order.
  const signalled = new Promise<NodeJS.Signals>((resolve) =>
    process.on('SIGTERM', resolve).on('SIGINT', resolve),
  );
  const opened = await openHost(context, nodeDir);
  const { host, selection, snapshots, cache, nodeLease, tenantFiles, inheritance } = opened;

  const reporter = new Reporter(bus, nodeLease, log);
  const roster = new Roster(log, reporter.report);
  const warmImages = new WarmImages();
  for (const tenant of inheritance.tenants) {
    roster.add(tenant);
    warmImages.note(tenant.machine.spec.disk);
  }
  for (const { lease, cause } of inheritance.losses) roster.fence(lease, gone(cause, null));
  nodeLease.enforce(
    new Fencing({ bus, nodeId, roster, driver: opened.driver, log }, () => {
      reporter.soon();
      host.pool.fillSoon();
    }),
  );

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
  const volumes = new Volumes(bus, sharing);
  // Without the lease, its volumes may have another writer by now.
  roster.salvage = async (tenant) => void (nodeLease.holds() && (await volumes.salvage(tenant)));
  const sampler = new Sampler(bus, host, roster);
  const isMemoryShort = memoryShortage(settings.OFFSHOOT_PARK_BELOW_MIB);
  const atMost = (size: number) => () => (isMemoryShort() ? 0 : size);
  const berths = new Berths(host, atMost(opened.poolSizes.built));
  const warmGuests = new WarmGuests(host, atMost(opened.poolSizes.warm), (machine) =>
    sampler.exempt(machine),
  );
  measurePool({ warm: warmGuests.rack, built: berths.rack, empty: host.pool.empties });
  const incarnation = randomId();
  const lifecycle = new Lifecycle({
    host,
    nodeDir,
    incarnation,
    nodeLease,
    tenantFiles,
    roster,
    capacity,
    snapshots,
    bootSnapshots,
    catalogue,
    sharing,
    volumes,
    warmImages,
    berths,
    warmGuests,
    authorityOf: async (sandboxId) =>
      (await bus.call(gatewayCalls.bindings, { sandboxId })).authority,
  });

  serveLifecycle(bus, lifecycle, roster, nodeId);
  serveGuests(context, opened, roster);

  const sampling = repeat('sampling guests', settings.OFFSHOOT_SAMPLE_MS, log, () =>
    sampler.round(),
  );
  const parking = parkIdle(bus, roster, isMemoryShort, log);
  const trimming = settings.OFFSHOOT_TRIM === 'on' ? trimQuiet(roster, log) : undefined;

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
      offline: host.uplink.offline ?? null,
      sandboxes: roster.size,
      maxSandboxes: capacity.maxSandboxes,
      ...hostMemory(),
      load: hostLoad(),
      ...sharing.status(),
      guestMemory: sampler.guestMemory(),
      cache: cache.stats(),
    },
  });
  measureNode(() => describe('ready').status, cache);
  const loseAll = async (cause: string) => {
    await Promise.all(roster.all().map((tenant) => roster.evict(tenant, cause)));
    await roster.cleared();
  };

  let stopping = false;
  void host.blockd.exited.then(async (cause) => {
    if (stopping) return;
    // No guest can go on without its disk. A new process brings a new blockd.
    lifecycle.draining = true;
    const clearUp = async () => {
      await loseAll(`the node's blockd ended: ${cause}`);
      await Promise.all([host.pool.close(), imageWork.close(false)]);
      await reporter.stop(describe('down'));
      await nodeLease.stop();
      await opened.daemons.stop();
    };
    await Promise.race([clearUp(), sleep(LAST_WORDS_MS * host.timeoutScale)]);
    throw new Error(`blockd ended: ${cause}`);
  });
  const takesGuests = () => !lifecycle.draining && nodeLease.holds();
  const registered = reporter.start(() => describe(takesGuests() ? 'ready' : 'draining'));
  const early = await Promise.race([registered, signalled]);
  // The service acts on signals only once this function has returned.
  if (early) setImmediate(() => process.kill(process.pid, early));

  return {
    ready: () => nodeLease.holds(),
    async drain() {
      void sampling.stop();
      void parking.stop();
      void trimming?.stop();
      const pausing = lifecycle.pauseAll(reporter.report);
      reporter.soon();
      const closing = Promise.all([host.pool.close(), imageWork.close(true)]);
      // A frozen guest cannot be captured, and may be running on another node by now.
      await Promise.race([Promise.all([pausing, closing]), nodeLease.forsaken()]);
      const failed = roster.size;
      await loseAll('its node stopped, and could not pause it first');
      await closing;
      await sharing.drain();
      await reporter.stop(describe('down'));
      if (failed > 0) throw new Error(`${failed} sandboxes could not be paused, and are lost`);
    },
    async stop() {
      stopping = true;
      await Promise.all([catalogue.stop(), sharing.stop(), nodeLease.stop()]);
      await host.layers.deleted();
      await opened.daemons.stop();
      await cache.close();
    },
  };
});
