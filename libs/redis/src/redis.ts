import { OffshootError } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { Redis } from 'ioredis';

export type { Redis };

const COMMAND_TIMEOUT_MS = 15_000;
const RECONNECT_MS = 100;
/** A command waits out a quick restart of Redis, and no more. */
const RECONNECTS_PER_COMMAND = 20;

/** Connects, waiting for Redis to come up, and reconnects for ever. A wrong password is an error. */
export async function openRedis(url: string, timeoutScale: number, log: Logger): Promise<Redis> {
  const redis = new Redis(url, {
    commandTimeout: COMMAND_TIMEOUT_MS * timeoutScale,
    retryStrategy: () => RECONNECT_MS,
    maxRetriesPerRequest: RECONNECTS_PER_COMMAND,
  });
  let reachable = true;
  await new Promise<void>((resolve, reject) => {
    redis.on('ready', () => {
      reachable = true;
      resolve();
    });
    redis.on('error', (err: Error) => {
      if (/^(WRONGPASS|NOAUTH)/.test(err.message)) reject(new Error(`Redis says: ${err.message}`));
      if (reachable) log.warn({ err }, 'Redis is out of reach');
      reachable = false;
    });
  });
  return redis;
}

/** Reports any failure of a Redis command as `unavailable`. The command may have run. */
export function viaRedis<T>(command: Promise<T>): Promise<T> {
  return command.catch((cause: unknown) => {
    throw new OffshootError('unavailable', 'Redis did not answer, or refused a write', { cause });
  });
}
