import { openRedis } from '@offshoot/redis';
import { runService, secret } from '@offshoot/service';
import { z } from 'zod';
import { keyAuthenticator } from './auth';
import { Dispatcher } from './dispatcher';
import { openHttpDoor } from './http-door';
import { Idempotency } from './idempotency';
import { openNatsDoor } from './nats-door';
import { Router } from './router';
import { relayStreams } from './stream-relay';
import { Traces } from './traces';

const schema = z.object({
  OFFSHOOT_API_KEY: secret,
  OFFSHOOT_CLUSTER_TOKEN: secret,
  OFFSHOOT_REDIS_URL: z.url({ protocol: /^rediss?$/ }),
});

await runService(
  'gateway',
  schema,
  async ({ settings, bus, log, app, server }) => {
    const scale = settings.OFFSHOOT_TIMEOUT_SCALE;
    const redis = await openRedis(settings.OFFSHOOT_REDIS_URL, scale, log);
    const authenticate = keyAuthenticator(settings.OFFSHOOT_API_KEY);
    const router = new Router(bus, scale);
    const dispatcher = new Dispatcher(
      bus,
      authenticate,
      new Idempotency(redis, scale),
      router,
      new Traces(bus, scale),
    );

    const natsDoor = openNatsDoor(bus, dispatcher, log);
    openHttpDoor(app, dispatcher);
    relayStreams(app, server, {
      authenticate,
      bus,
      router,
      clusterToken: settings.OFFSHOOT_CLUSTER_TOKEN,
      log,
    });

    return {
      ready: () => redis.status === 'ready',
      drainDoor: (graceMs) => natsDoor.drain(graceMs),
      stop: () => redis.disconnect(),
    };
  },
  { isPublic: true },
);
