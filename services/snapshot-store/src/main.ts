import { checkObjectStore, openObjectStore, storeSettings } from '@offshoot/object-store';
import { openRedis } from '@offshoot/redis';
import { redisUrl, runService, secret, wholeNumber } from '@offshoot/service';
import * as z from 'zod';
import { partsOf, startSnapshotStore } from './service';

const HOUR_MS = 3600_000;
const DAY_MS = 24 * HOUR_MS;

const schema = z.object({
  ...storeSettings,
  OFFSHOOT_REDIS_URL: redisUrl,
  OFFSHOOT_CLUSTER_TOKEN: secret,
  OFFSHOOT_COLLECT_GRACE_MS: wholeNumber(1000, 30 * DAY_MS).default(HOUR_MS),
  OFFSHOOT_COLLECT_EVERY_MS: wholeNumber(100, 7 * DAY_MS).default(HOUR_MS / 4),
  OFFSHOOT_COLLECT_SILENT_MS: wholeNumber(1000, 365 * DAY_MS).default(DAY_MS),
  OFFSHOOT_BOOT_UNUSED_MS: wholeNumber(1000, 3650 * DAY_MS).default(30 * DAY_MS),
  OFFSHOOT_PARALLEL_UPLOADS: wholeNumber(1, 64).default(4),
});

await runService('snapshot-store', schema, async ({ settings, bus, log }) => {
  const options = {
    clusterToken: settings.OFFSHOOT_CLUSTER_TOKEN,
    timeoutScale: settings.OFFSHOOT_TIMEOUT_SCALE,
    graceMs: settings.OFFSHOOT_COLLECT_GRACE_MS,
    collectEveryMs: settings.OFFSHOOT_COLLECT_EVERY_MS,
    silentMs: settings.OFFSHOOT_COLLECT_SILENT_MS,
    bootUnusedMs: settings.OFFSHOOT_BOOT_UNUSED_MS,
    parallelUploads: settings.OFFSHOOT_PARALLEL_UPLOADS,
  };
  const store = openObjectStore(settings);
  await checkObjectStore(store, log);
  const redis = await openRedis(settings.OFFSHOOT_REDIS_URL, options.timeoutScale, log);
  const replica = await startSnapshotStore(partsOf({ store, redis, bus, log, options }));
  return { ...replica, ready: () => redis.status === 'ready' };
});
