import type { Bus } from '@offshoot/bus';
import { OffshootError } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Locks, Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';
import type { RedisIndex } from './redis-index';

const TURN_WAIT_MS = 120_000;

export interface Options {
  clusterToken: string;
  timeoutScale: number;
  /** How long a blob stays condemned before it is deleted. */
  graceMs: number;
  collectEveryMs: number;
  /** How long a silent node protects blobs that it never reported. */
  silentMs: number;
  bootUnusedMs: number;
  parallelUploads: number;
}

/** What every module of a replica works with. */
export interface Parts {
  store: ObjectStore;
  redis: Redis;
  index: RedisIndex;
  locks: Locks;
  bus: Bus;
  log: Logger;
  options: Options;
}

/** Runs `work` while no other replica runs any under this name. A long wait is `unavailable`. */
export async function inTurn<T>(
  { locks, options }: Parts,
  name: string,
  work: (lost: AbortSignal) => Promise<T>,
  waitMs = TURN_WAIT_MS,
): Promise<T> {
  const waiting = new AbortController();
  const giveUp = () => waiting.abort(new OffshootError('unavailable', `${name} is still busy`));
  const timer = setTimeout(giveUp, waitMs * options.timeoutScale);
  try {
    return await locks.run(name, work, waiting.signal);
  } finally {
    clearTimeout(timer);
  }
}
