import type { Bus } from '@offshoot/bus';
import { gatewayCalls, hasCode } from '@offshoot/contracts';
import type { Broker } from '@offshoot/network';
import { LRUCache } from 'lru-cache';

/** How long a secret that was changed or deleted may still be used. */
const FRESH_MS = 2000;
/** While the gateway or Redis is away, requests go on for this long. */
const OUTAGE_MS = 300_000;
const ANSWERS_KEPT = 64;

/** Fetches a sandbox's secrets from the gateway. They are only ever in this process's memory. */
export function brokerOf(bus: Pick<Bus, 'call'>, sandboxId: string): Broker {
  interface Kept {
    askedMs: number;
    answer: Promise<unknown>;
    good?: { value: unknown; atMs: number };
  }
  const kept = new LRUCache<string, Kept>({ max: ANSWERS_KEPT });

  function cached<T>(key: string, outageMs: number, ask: () => Promise<T>): Promise<T> {
    const [before, askedMs] = [kept.get(key), performance.now()];
    if (before && askedMs - before.askedMs < FRESH_MS) return before.answer as Promise<T>;
    const answer = ask().then(
      (value) => (entry.good = { value, atMs: askedMs }).value,
      (error: unknown) => {
        const { good } = entry;
        if (good && hasCode(error, 'unavailable') && askedMs - good.atMs < outageMs)
          return good.value as T;
        throw error;
      },
    );
    const entry: Kept = { askedMs, answer, good: before?.good };
    kept.set(key, entry);
    return answer;
  }

  return {
    hosts: () =>
      cached(
        '',
        Infinity,
        async () => (await bus.call(gatewayCalls.bindings, { sandboxId })).hosts,
      ),
    credentials: (host) =>
      cached(host, OUTAGE_MS, () => bus.call(gatewayCalls.credentials, { sandboxId, host })),
  };
}
