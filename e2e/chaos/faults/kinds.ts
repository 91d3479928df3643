import { setTimeout as sleep } from 'node:timers/promises';
import { TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import { SERVERS, SERVICES, type Cluster, type Server, type Service } from '../cluster/cluster';
import type { Daemon } from '../cluster/daemon';
import { fill } from '../cluster/disk';
import { CONTROL_ADDRESS, NATS_ADDRESS } from '../cluster/network';
import type { Node } from '../cluster/node';
import type { ProcessInfo } from '../cluster/processes';
import { signal, textOf } from '../cluster/shell';
import type { Guest } from '../model/guests';
import type { Effect } from '../model/harms';
import type { Random } from '../random';
import type { Api } from '../workload/api';
import { damage } from './damage';

export const LEASE_MS = 10_000;
const SHORT_MS = [500, 3000] as const;
const MEDIUM_MS = [3000, 18_000] as const;
/** Past the lease and the scheduler's margin. */
const LONG_MS = [18_000, 22_000] as const;
const FULL_MS = [3000, 8000] as const;
const LEFT_BYTES = [0, 2 ** 20, 6 * 2 ** 20];

/** What one fault works with. */
export interface Scene {
  cluster: Cluster;
  api: Api;
  random: Random;
  /** The victim of a fault that hits a node. */
  node: Node;
  families: Map<string, string>;
  guests(): Guest[];
  /** Tells the model, from now until the fault is healed. */
  harm(effect: Effect): void;
}

export interface FaultKind {
  /** What no other fault may use meanwhile. `node`, `link` and `disk` are the victim's. */
  holds: string[];
  /** Injects the fault and heals it. Says what it hit, or nothing if there was no victim. */
  run(scene: Scene): Promise<string | undefined> | string | undefined;
}

type Span = readonly [leastMs: number, mostMs: number];

const wait = ({ random }: Scene, span: Span) => sleep(random.between(...span) * TIMEOUT_SCALE);
const names = (daemons: Daemon[]) => daemons.map(({ spec }) => spec.name).join(' and ');

/** One replica, and now and then both. */
function victims(scene: Scene, name: Service | Server): Daemon[] {
  const all = scene.random.shuffled(scene.cluster.replicas(name));
  const chosen = scene.random.chance(0.25) ? all : all.slice(0, 1);
  const renewsLeases = ['nats', 'redis', 'scheduler'].includes(name);
  if (renewsLeases && chosen.length === all.length) scene.harm({ kind: 'silent' });
  return chosen;
}

function vmHostOf(scene: Scene): Daemon[] {
  scene.harm({ kind: 'silent', nodeId: scene.node.id });
  return [scene.node.vmHost];
}

async function restart(
  scene: Scene,
  daemons: Daemon[],
  name: NodeJS.Signals,
  span: Span = SHORT_MS,
) {
  await Promise.all(daemons.map((daemon) => daemon.stop(name)));
  await wait(scene, span);
  await Promise.all(daemons.map((daemon) => daemon.start()));
  return names(daemons);
}

async function suspend(scene: Scene, daemons: Daemon[], span: Span) {
  const continues = daemons.map((daemon) => daemon.suspend());
  await wait(scene, span);
  for (const goOn of continues) goOn();
  return names(daemons);
}

const peersOf = ({ cluster, node }: Scene) =>
  cluster.nodes.map(({ address }) => address).filter((address) => address !== node.address);
const everyone = (scene: Scene) => [CONTROL_ADDRESS, NATS_ADDRESS, ...peersOf(scene)];

const cut = (from: (scene: Scene) => string[], span: Span): FaultKind => ({
  holds: ['link'],
  async run(scene) {
    const [{ cluster, node }, others] = [scene, from(scene)];
    if (others.includes(NATS_ADDRESS)) scene.harm({ kind: 'silent', nodeId: node.id });
    const mend = await cluster.network.cut(node.address, others);
    await wait(scene, span);
    await mend();
    return node.id;
  },
});

async function fillFor(scene: Scene, dir: string, leftBytes = scene.random.pick(LEFT_BYTES) ?? 0) {
  const free = await fill(dir, leftBytes);
  await wait(scene, FULL_MS);
  await free();
}

async function cutPower(scene: Scene): Promise<void> {
  scene.harm({ kind: 'killed', nodeId: scene.node.id });
  scene.harm({ kind: 'silent', nodeId: scene.node.id });
  await scene.node.cutPower();
}

/** Kills one of the two daemons of blockd's binary, and waits for vm-host to start another. */
async function killHelper({ node }: Scene, command: 'serve' | 'warden', before = () => {}) {
  const isIt = ({ pid }: ProcessInfo) =>
    textOf(`/proc/${pid}/cmdline`).includes(`blockd\0${command}\0`);
  const find = () => node.processes().find(isIt)?.pid;
  const pid = find();
  if (pid === undefined) return undefined;
  before();
  signal(pid, 'SIGKILL');
  await waitFor(() => (find() ?? pid) !== pid);
  await node.vmHost.ready();
  return node.id;
}

const perProcess = (verb: string, of: readonly (Service | Server)[], run: typeof suspend) =>
  Object.fromEntries(
    of.map((name): [string, FaultKind] => [
      `${verb} ${name}`,
      { holds: [name], run: (scene) => run(scene, victims(scene, name), SHORT_MS) },
    ]),
  );

export const FAULTS: Record<string, FaultKind> = {
  ...perProcess('kill', [...SERVICES, ...SERVERS], (scene, all) => restart(scene, all, 'SIGKILL')),
  'terminate a service': {
    holds: [...SERVICES],
    run: (scene) =>
      restart(scene, victims(scene, scene.random.pick(SERVICES) ?? 'gateway'), 'SIGTERM'),
  },
  "cut Redis's power": {
    holds: ['redis'],
    async run(scene) {
      const [servers, disk] = [victims(scene, 'redis'), scene.cluster.disks.redis];
      for (const server of servers) server.suspend();
      await disk.cutPower();
      await Promise.all(servers.map((server) => server.stop('SIGKILL')));
      await disk.remount();
      return restart(scene, servers, 'SIGKILL');
    },
  },
  'stop a service': {
    holds: [...SERVICES],
    run: (scene) =>
      suspend(scene, victims(scene, scene.random.pick(SERVICES) ?? 'gateway'), SHORT_MS),
  },
  'stop a server': {
    holds: [...SERVERS],
    run: (scene) => suspend(scene, victims(scene, scene.random.pick(SERVERS) ?? 'nats'), SHORT_MS),
  },
  'stop vm-host': { holds: ['node'], run: (scene) => suspend(scene, vmHostOf(scene), SHORT_MS) },
  'stop vm-host past the lease': {
    holds: ['node'],
    run: (scene) => suspend(scene, vmHostOf(scene), LONG_MS),
  },
  'kill vm-host': {
    holds: ['node'],
    run: (scene) =>
      restart(scene, vmHostOf(scene), 'SIGKILL', scene.random.chance(0.25) ? LONG_MS : SHORT_MS),
  },
  'terminate vm-host': {
    holds: ['node'],
    run: (scene) => restart(scene, vmHostOf(scene), 'SIGTERM'),
  },
  'kill blockd': {
    holds: ['node'],
    async run(scene) {
      const { id: nodeId, vmHost } = scene.node;
      const victim = await killHelper(scene, 'serve', () => {
        scene.harm({ kind: 'killed', nodeId });
        scene.harm({ kind: 'silent', nodeId });
        vmHost.mayExit = true;
      });
      vmHost.mayExit = false;
      return victim;
    },
  },
  'kill the warden': { holds: ['node'], run: (scene) => killHelper(scene, 'warden') },
  'kill a VMM': {
    holds: [],
    run(scene) {
      const guest = scene.random.pick(scene.guests());
      if (!guest) return undefined;
      const { nodeId, sandboxId, pid } = guest;
      scene.harm({ kind: 'killed', nodeId, sandboxId });
      signal(pid, 'SIGKILL');
      return `${sandboxId} on ${nodeId}`;
    },
  },
  'reboot a node': {
    holds: ['node', 'link', 'disk'],
    async run(scene) {
      await cutPower(scene);
      await wait(scene, SHORT_MS);
      await scene.node.boot();
      return scene.node.id;
    },
  },
  'lose a node': {
    holds: ['node', 'link', 'disk'],
    async run(scene) {
      const { cluster, node } = scene;
      scene.harm({ kind: 'wiped', nodeId: node.id });
      await cutPower(scene);
      await node.spec.disk.destroy();
      await wait(scene, SHORT_MS);
      const successor = await cluster.addNode(node.spec.slot, scene.random.chance(0.5));
      await successor.boot();
      return `${node.id}, replaced by ${successor.id}`;
    },
  },
  'cut a node off': cut(everyone, SHORT_MS),
  'cut a node off past the lease': cut(everyone, LONG_MS),
  'cut a node from NATS': cut(() => [NATS_ADDRESS], SHORT_MS),
  'cut a node from NATS past the lease': cut(() => [NATS_ADDRESS], LONG_MS),
  'cut a node from the services': cut(() => [CONTROL_ADDRESS], MEDIUM_MS),
  'cut a node from its peers': cut(peersOf, MEDIUM_MS),
  "fill a node's disk": {
    holds: ['disk'],
    async run(scene) {
      scene.harm({ kind: 'full', nodeId: scene.node.id });
      await fillFor(scene, scene.node.diskPath());
      return scene.node.id;
    },
  },
  "fill the store's disk": {
    holds: ['s3'],
    async run(scene) {
      scene.harm({ kind: 'full' });
      await fillFor(scene, scene.cluster.disks.store.dir);
      return 's3';
    },
  },
  "fill image-cache's disk": {
    holds: ['cache'],
    run: (scene) => fillFor(scene, scene.cluster.disks.cache.dir).then(() => 'image-cache'),
  },
  "fill Redis's disk": {
    holds: ['redis'],
    async run(scene) {
      const servers = victims(scene, 'redis');
      // Redis ends, rather than acknowledge a write that it could not sync.
      for (const server of servers) server.mayExit = true;
      await fillFor(scene, scene.cluster.disks.redis.dir, 0);
      await Promise.all(servers.map((server) => server.ready()));
      for (const server of servers) server.mayExit = false;
      return names(servers);
    },
  },
  'corrupt a blob': { holds: ['s3'], run: (scene) => damage.blob(scene) },
  'corrupt a manifest': { holds: ['s3'], run: (scene) => damage.manifest(scene) },
  'corrupt cached chunks': { holds: ['disk', 'cache'], run: (scene) => damage.chunks(scene) },
  'corrupt a layer file': { holds: [], run: (scene) => damage.layer(scene) },
};
