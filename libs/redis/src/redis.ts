import { OffshootError } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { isTlsRefusal } from '@offshoot/tls';
import { Redis, type Command } from 'ioredis';

export type { Redis };

const COMMAND_TIMEOUT_MS = 15_000;
const RECONNECT_MS = 100;
/** A command waits out a quick restart of Redis, and no more. */
const RECONNECTS_PER_COMMAND = 20;

/** After a reconnection ioredis sends all that was waiting, even what has failed by its timeout. */
class PunctualRedis extends Redis {
  override sendCommand(...[command, stream]: Parameters<Redis['sendCommand']>): unknown {
    const { isSettled } = command as Command & { isSettled?: boolean };
    return isSettled ? command.promise : super.sendCommand(command, stream);
  }
}

/**
 * Connects, waiting for Redis to come up, and reconnects for ever. A wrong password is an error,
 * and so is a certificate that cannot be trusted.
 */
export async function openRedis(url: string, timeoutScale: number, log: Logger): Promise<Redis> {
  const redis = new PunctualRedis(url, {
    commandTimeout: COMMAND_TIMEOUT_MS * timeoutScale,
    // Over a link that was cut, the kernel would take minutes to give up.
    socketTimeout: COMMAND_TIMEOUT_MS * timeoutScale,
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
      if (isTlsRefusal(err)) reject(new Error(`TLS with Redis failed: ${err.message}`));
      if (reachable) log.warn({ err }, 'Redis is out of reach');
      reachable = false;
    });
  }).catch((error: unknown) => {
    redis.disconnect();
    throw error;
  });
  return redis;
}

/** Reports any failure of a Redis command as `unavailable`. The command may have run. */
export function viaRedis<T>(command: Promise<T>): Promise<T> {
  return command.catch((cause: unknown) => {
    throw new OffshootError('unavailable', 'Redis did not answer, or refused a write', { cause });
  });
}
