import { Bus } from '@offshoot/bus';
import { openRedis } from '@offshoot/redis';
import { repeat } from '@offshoot/service';
import { createLogger } from '@offshoot/telemetry';
import { startNats, startRedis } from '@offshoot/testing';
import { RENEWALS_PER_LEASE, Replicas } from './replicas';

type Hook = (work: () => Promise<void>) => void;
type Server = Awaited<ReturnType<typeof startRedis>>;

const LONG_LEASE_MS = 600_000;

/** For system tests: real Redis and NATS for a file, emptied after each test. Pass Vitest's hooks. */
export function useTestReplicas(hooks: Record<'beforeAll' | 'afterAll' | 'afterEach', Hook>) {
  const log = createLogger('test', 'fatal');
  const kills: (() => Promise<void>)[] = [];
  let nats: Server;
  let redisServer: Server;
  hooks.beforeAll(
    async () => void ([nats, redisServer] = await Promise.all([startNats(), startRedis()])),
  );
  hooks.afterAll(async () => void (await Promise.all([nats.stop(), redisServer.stop()])));
  hooks.afterEach(async () => {
    await Promise.all(kills.splice(0).map((kill) => kill()));
    const redis = await openRedis(redisServer.url, 1, log);
    await redis.flushall();
    redis.disconnect();
  });
  return {
    get redis() {
      return redisServer;
    },
    /** One replica's connections. `kill` cuts them, as its death would. */
    async join(id: string, leaseMs = LONG_LEASE_MS) {
      const redis = await openRedis(redisServer.url, 1, log);
      const bus = await Bus.connect({ url: nats.url, name: 'image-cache', timeoutScale: 1, log });
      const replicas = new Replicas(redis, id, `http://${id}.invalid`, leaseMs);
      await replicas.renew();
      const renewals = repeat('renewals', leaseMs / RENEWALS_PER_LEASE, log, () =>
        replicas.renew(),
      );
      const kill = async () => {
        redis.disconnect();
        await Promise.all([renewals.stop(), bus.close()]);
      };
      kills.push(kill);
      return { redis, bus, replicas, renewals, log, kill };
    },
  };
}
