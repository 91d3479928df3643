import { viaRedis, type Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';
import { PREFIX } from '../shared-state';

const KEPT_SECONDS = 30 * 24 * 3600;

const keyOf = (digest: string) => `${PREFIX}suspect:${digest}`;

/** The blobs in which a reader has found damage, which may or may not be the object store's. */
export interface Suspects {
  /** Never waits, and never fails: a reader who meets the damage again reports it again. */
  add(digest: string): void;
  has(digest: string): Promise<boolean>;
  delete(digest: string): Promise<unknown> | boolean;
}

/** Shares them among the replicas. */
export const sharedSuspects = (redis: Redis, log: Logger): Suspects => ({
  add(digest) {
    redis
      .set(keyOf(digest), '', 'EX', KEPT_SECONDS)
      .catch((err: unknown) => log.warn({ err, digest }, 'a damaged blob could not be noted'));
  },
  has: async (digest) => (await viaRedis(redis.exists(keyOf(digest)))) === 1,
  delete: (digest) => viaRedis(redis.del(keyOf(digest))),
});
