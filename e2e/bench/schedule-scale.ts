import { setTimeout as sleep } from 'node:timers/promises';
import { HEARTBEAT_INTERVAL_MS, warmKeyOf } from '@offshoot/contracts';
import { fakeImage, Simulation, waitFor, writeFormerRecords } from '@offshoot/testing';
import { median, type Row } from './measure';

const GUESTS_PER_NODE = 100;
const PLACEMENTS_PER_ROUND = 50;
const WARM_UP_PLACEMENTS = 500;
const IMAGES_PER_NODE = 20;
const JOINS_AT_ONCE = 16;
const DAY_MS = 24 * 3600_000;

/** Unlike nodes, each with its running sandboxes. One in ten has the image that is asked for. */
async function populate(sim: Simulation, nodeCount: number): Promise<void> {
  const asked = fakeImage().layers.map(({ digest }) => warmKeyOf(digest));
  const nodes = Array.from({ length: nodeCount }, (_, n) => {
    const others = Array.from({ length: IMAGES_PER_NODE }, (_, k) => `image-${(n + 7 * k) % 500}`);
    const warm = n % 10 === 0 ? [...asked, ...others] : others;
    return sim.makeNode({ warm, load: (n % 7) / 7, memoryAvailableMib: 30_000 + (n % 13) * 1000 });
  });
  const deadline = new Date(Date.now() + DAY_MS).toISOString();
  const sandboxes = nodes.flatMap(({ id: nodeId, guests }) =>
    Array.from({ length: GUESTS_PER_NODE }, (_, n) => {
      guests.set(`${nodeId}-${n}`, 1);
      return { id: `${nodeId}-${n}`, nodeId, deadline, timeoutMs: DAY_MS };
    }),
  );
  // The scheduler builds its own indexes from these, which takes far less than as many creates.
  await writeFormerRecords(sim.redis, sandboxes);
  await sim.addReplica();
  const joining = nodes.values();
  const joinInTurn = async () => {
    // Real nodes' heartbeats are not in step.
    for (const node of joining) await sleep(50 * Math.random()).then(() => node.join(sim.bus));
  };
  await Promise.all(Array.from({ length: JOINS_AT_ONCE }, joinInTurn));
  await waitFor(async () => {
    const listed = (await sim.call('node.list', {})).nodes;
    return listed.filter(({ state }) => state === 'ready').length === nodeCount;
  });
}

/** The sandbox is deleted again, untimed, so that the cluster keeps its size. */
async function place(sim: Simulation): Promise<number> {
  const start = performance.now();
  const { id } = await sim.call('sandbox.create', { template: 'base' });
  const ms = performance.now() - start;
  await sim.call('sandbox.delete', { id });
  return ms;
}

/** What heartbeats and upkeep alone cost. */
async function idleCommandsPerSecond({ redis }: Simulation): Promise<number> {
  const read = async () =>
    Number(/total_commands_processed:(\d+)/.exec(await redis.info('stats'))?.[1]);
  const [before, start] = [await read(), performance.now()];
  await sleep(HEARTBEAT_INTERVAL_MS);
  return (1000 * ((await read()) - before)) / (performance.now() - start);
}

/** One cluster. Its nodes are quiet between its rounds, so that the other pays for none of its work. */
async function side(sim: Simulation, nodeCount: number) {
  const beat = (on: boolean) => sim.nodes.forEach((node) => (node.beats = on));
  await populate(sim, nodeCount);
  for (let n = 0; n < WARM_UP_PLACEMENTS; n++) await place(sim);
  beat(false);
  const samples: number[] = [];
  const idle: number[] = [];
  return {
    samples,
    async round() {
      beat(true);
      idle.push((await idleCommandsPerSecond(sim)) / nodeCount);
      for (let n = 0; n < PLACEMENTS_PER_ROUND; n++) samples.push(await place(sim));
      beat(false);
    },
    note() {
      const mean = samples.reduce((sum, ms) => sum + ms) / samples.length;
      const slow = [...samples].sort((a, b) => a - b)[Math.floor(0.99 * samples.length)];
      return (
        `${nodeCount} nodes, ${nodeCount * GUESTS_PER_NODE} sandboxes: ${samples.length} placements, ` +
        `mean ${mean.toFixed(1)} ms, 99th percentile ${slow?.toFixed(1)} ms; ` +
        `at rest, ${median(idle).toFixed(1)} Redis commands a second for each node`
      );
    },
  };
}

/** `onOpen` gets what ends the simulations early. */
export async function scheduleScale(
  rounds: number,
  onOpen: (close: () => Promise<void>) => void,
): Promise<Row> {
  const sims: Simulation[] = [];
  const close = async () => void (await Promise.all(sims.splice(0).map((sim) => sim.close())));
  const open = async (nodeCount: number) => {
    // No node may count as dead while others are being set up or measured.
    const sim = await Simulation.open({
      OFFSHOOT_LEASE_MS: `${DAY_MS}`,
      OFFSHOOT_LOG_LEVEL: 'warn',
    });
    sims.push(sim);
    return side(sim, nodeCount);
  };
  onOpen(close);
  try {
    const [large, small] = [await open(1000), await open(100)];
    for (let round = 0; round < rounds; round++)
      for (const each of [large, small]) await each.round();
    const notes = [
      'a real scheduler, NATS and Redis; the nodes are simulated',
      large.note(),
      small.note(),
    ];
    return { value: median(large.samples), baseline: median(small.samples), unit: 'ms', notes };
  } finally {
    await close();
  }
}
