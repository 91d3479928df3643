import { Locks, openRedis } from '@offshoot/redis';
import { redisUrl, runService, untilAvailable, wholeNumber } from '@offshoot/service';
import * as z from 'zod';
import { Agenda } from './agenda';
import { Groups } from './groups/groups';
import { Line } from './groups/line';
import { Heartbeats } from './heartbeats';
import { Steps } from './history/steps';
import { keys } from './keys';
import { Knocks } from './knocks';
import { limitsFor } from './limits';
import { measureScheduler } from './measures';
import { Mounts } from './mounts';
import { Nodes } from './nodes';
import { OpenForks } from './open-forks';
import { startOutbox } from './outbox';
import { watchPersistence } from './persistence';
import { Placer } from './placer';
import { Queue } from './queue';
import { Quotas } from './quotas';
import { Rebuild } from './rebuild';
import { Records } from './records';
import { Replica } from './replica';
import { Samples } from './samples';
import { Scripts } from './scripts';
import { serveCalls } from './serve-calls';
import { serveOperations } from './serve-operations';
import { Settler } from './settler';
import { upgrade } from './upgrade';
import { Upkeep } from './upkeep';

const schema = z.object({
  OFFSHOOT_REDIS_URL: redisUrl,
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
  const parts = {
    ...base,
    settler,
    placer,
    queue,
    forks,
    rebuild,
    quotas: new Quotas(scripts),
    mounts: new Mounts(scripts),
    samples: new Samples(scripts),
    groups: new Groups(scripts),
    line: new Line(scripts, replica),
  };
  const upkeep = new Upkeep(parts, new Agenda(scripts), heartbeats, locks);

  measureScheduler(parts, upkeep);
  serveOperations(parts);
  serveCalls(parts, upkeep);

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
