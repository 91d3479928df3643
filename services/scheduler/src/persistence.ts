import type { Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';

const NEEDED = {
  appendonly: 'yes',
  appendfsync: 'always',
  'no-appendfsync-on-rewrite': 'no',
  'maxmemory-policy': 'noeviction',
};

/** Says, now and after each reconnection, if Redis could forget a write that it has acknowledged. */
export async function watchPersistence(redis: Redis, log: Logger): Promise<void> {
  const check = async () => {
    const wrong: string[] = [];
    for (const [name, needed] of Object.entries(NEEDED)) {
      const [, found] = await redis.config('GET', name);
      if (found !== needed) wrong.push(`"${name}" is ${found ?? 'unknown'}, and must be ${needed}`);
    }
    if (wrong.length === 0) return;
    log.error(`Redis can lose acknowledged pauses and sandboxes: ${wrong.join('; ')}`);
  };
  const checkOrSay = () =>
    check().catch((err: unknown) => {
      log.warn({ err, needed: NEEDED }, 'Redis does not show its settings; check them yourself');
    });
  redis.on('ready', () => void checkOrSay());
  await checkOrSay();
}
