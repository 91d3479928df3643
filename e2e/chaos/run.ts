// One run, inside the namespaces that `launch.ts` made for it. Their end stops the cluster.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import { Cluster } from './cluster/cluster';
import { inject } from './faults/inject';
import { LEASE_MS } from './faults/kinds';
import { planFaults } from './faults/plan';
import { takeInventory } from './inventory';
import { Journal } from './journal';
import type { Orders } from './launch';
import { Patience, untruths } from './model/guests';
import { Harms } from './model/harms';
import { leaksIn } from './model/leaks';
import { Violation } from './model/violation';
import { outages } from './outages';
import { Random } from './random';
import { Watch } from './watch';
import { Api } from './workload/api';
import { drainNowAndThen } from './workload/drains';
import type { Surroundings } from './workload/subject';
import { SHAPE, Workload } from './workload/workload';

const POOL_SIZE = 1;
const LEAKS_SHOWN = 8;
const AUDIT_EVERY_MS = 2000;
/** Longer than several faults in a row. */
const UNTRUTH_LIMIT_MS = 120_000 * TIMEOUT_SCALE;
const COLLECTION_LIMIT_MS = 120_000 * TIMEOUT_SCALE;

const [dir = '', ordersJson = ''] = process.argv.slice(2);
const orders = JSON.parse(ordersJson) as Orders;
const journal = new Journal(join(dir, 'logs/chaos.log'), orders.seed);
const random = new Random(`${orders.seed}`);

async function audit(api: Api, watch: Watch, signal: AbortSignal): Promise<void> {
  const patience = new Patience(UNTRUTH_LIMIT_MS);
  for (; !signal.aborted; await sleep(AUDIT_EVERY_MS)) {
    const { sandboxes } = await api.call('sandbox.list', {});
    const overdue = patience.overdue(untruths(sandboxes, watch.guests()), Date.now());
    for (const violation of overdue) journal.fail(violation);
    journal.count('checks', 'records against processes', sandboxes.length);
  }
}

async function faultsUnderLoad(cluster: Cluster, watch: Watch, around: Surroundings) {
  const { api, context } = around;
  const workload = new Workload(around, random.split('workload'));
  const stage = { cluster, api, families: workload.families, guests: () => watch.guests() };
  const plan = planFaults(random.split('faults'), orders.kinds, orders.faults);
  const [faults, work] = [new AbortController(), new AbortController()];
  const healed = Promise.all([
    inject(plan, stage, context.harms, journal).finally(() => faults.abort()),
    drainNowAndThen(around, random.split('drains'), faults.signal),
  ]).then(() => journal.say('all is healed; verifying and deleting every sandbox'));
  await Promise.all([
    healed,
    workload.run(healed).finally(() => work.abort()),
    audit(api, watch, work.signal).catch((error: unknown) => journal.fail(error)),
  ]);
  return [...workload.families.keys()];
}

/** As an operator must. Until then the collector keeps all that such a node may hold. */
async function removeLostNodes(cluster: Cluster, api: Api) {
  for (const { id } of (await api.call('node.list', {})).nodes) {
    if (cluster.nodes.some((node) => node.id === id)) continue;
    // It is refused until the node counts as down.
    await waitFor(() => api.call('node.remove', { id }));
  }
}

async function checkForLeaks(cluster: Cluster, api: Api, watch: Watch, ids: string[]) {
  journal.say('waiting for collection');
  for (const deadline = Date.now() + COLLECTION_LIMIT_MS; ; await sleep(AUDIT_EVERY_MS)) {
    const isLast = Date.now() > deadline;
    // Things go away while they are being listed.
    const inventory = await takeInventory(cluster, api, watch.guests()).catch((error: unknown) => {
      if (isLast) throw error;
    });
    if (!inventory) continue;
    writeFileSync(join(dir, 'logs/inventory.json'), JSON.stringify(inventory, null, 2));
    const leaks = leaksIn(inventory, POOL_SIZE, ids);
    if (leaks.length > 0 && !isLast) continue;
    if (leaks.length > 0) {
      const some = leaks.slice(0, LEAKS_SHOWN).join('; ');
      journal.fail(new Violation('leak', `${leaks.length}, all in inventory.json: ${some}`));
    }
    return journal.count('checks', 'searches for leaks');
  }
}

async function main(): Promise<void> {
  const cluster = await Cluster.start({
    dir,
    replacements: Math.ceil(orders.faults / orders.kinds.length),
    env: {
      ...(orders.scenario === 'faults' && { OFFSHOOT_LEASE_MS: `${LEASE_MS}` }),
      OFFSHOOT_POOL_SIZE: `${POOL_SIZE}`,
      OFFSHOOT_NODE_CACHE_MIB: '512',
      OFFSHOOT_COLLECT_EVERY_MS: '3000',
      OFFSHOOT_COLLECT_GRACE_MS: '10000',
    },
    onCrash: (how) => journal.fail(new Violation('crash', how)),
  });
  process.on('exit', () => cluster.nodes.forEach((node) => node.halt()));
  journal.report.disks = cluster.diskKind;
  const watch = new Watch(cluster, journal);
  const api = await Api.open(cluster, journal);
  const around: Surroundings = {
    api,
    journal,
    nodeIds: () => cluster.nodes.filter(({ hasJoined }) => hasJoined).map(({ id }) => id),
    context: {
      harms: new Harms(LEASE_MS * TIMEOUT_SCALE),
      hosts: (sandboxId, sinceMs) => watch.hosts(sandboxId, sinceMs),
      now: Date.now,
      excuse(sandboxId, what, fault) {
        journal.note(`excused ${sandboxId}: ${what}, after ${fault}`);
        journal.count('excused', `${what}, after: ${fault}`);
      },
    },
  };

  // The image boots before the first fault, so that the faults meet sandboxes.
  const { id } = await api.call('sandbox.create', { template: 'base', ...SHAPE });
  if (!watch.guests().some(({ sandboxId }) => sandboxId === id)) {
    throw new Error('the VMM of a running sandbox cannot be found, so no double run could be');
  }
  await api.call('sandbox.delete', { id });
  // Until then a node's sandboxes share files of the boot, and damage to one would hit them all.
  await waitFor(async () => (await cluster.bucket.keys()).some((key) => key.startsWith('boots/')));
  await waitFor(() => cluster.nodes.every((node) => node.list('layers').length === 0));
  journal.say(`the cluster is up, with disks of ${cluster.diskKind}`);

  const ids = await (orders.scenario === 'faults'
    ? faultsUnderLoad(cluster, watch, around)
    : outages(cluster, watch, around, random));
  await removeLostNodes(cluster, api);
  await checkForLeaks(cluster, api, watch, [id, ...ids]);
}

// The pipe closes when the launcher ends, however that happens.
process.stdin.on('end', () => process.exit(1)).resume();
await main().catch((error: unknown) => journal.fail(error));
journal.note('the end');
writeFileSync(join(dir, 'logs/report.json'), JSON.stringify(journal.report, null, 2));
process.exit(0);
