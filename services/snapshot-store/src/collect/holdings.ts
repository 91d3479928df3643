import { schedulerCalls, vmHostCalls } from '@offshoot/contracts';
import pLimit from 'p-limit';
import * as z from 'zod';
import type { Parts } from '../parts';

const PARALLEL_NODES = 16;
const TRIES = 3;
/** Covers the difference between the store's clock and the scheduler's, and starts in flight. */
const MARGIN_MS = 60_000;

/** 52 bits of a digest, which fit a number. Two blobs that share them only protect each other. */
export const fingerprint = (digest: string): number => parseInt(digest.slice(-13), 16);

/** A node's last answer. `atMs` is 0 if it never gave one. */
const report = z.object({
  atMs: z.number(),
  fingerprints: z.array(z.number()),
  failingSinceMs: z.number().optional(),
});

/** A node that did not answer may hold any blob that was not yet condemned at its last answer. */
export interface Silent {
  nodeId: string;
  answeredAtMs: number;
  /** It has started nothing since, so it cannot hold a blob that was stored later. */
  downSinceMs: number;
  /** From then on it protects only what it last reported. */
  untilMs: number;
}

export interface Holdings {
  /** When the nodes began to be asked. */
  atMs: number;
  held: Set<number>;
  silent: Silent[];
}

/** Asks every node which blobs it needs. */
export async function gatherHoldings(parts: Parts): Promise<Holdings> {
  const { index, bus, log, options } = parts;
  const startedAt = performance.now();
  const holdings: Holdings = { atMs: await index.nowMs(), held: new Set(), silent: [] };
  const { atMs } = holdings;
  const nodes = await bus.call(schedulerCalls.nodes, {});

  await pLimit(PARALLEL_NODES).map(nodes, async ({ id, silentSince }) => {
    const known = await ask(parts, id, startedAt).then(
      (fingerprints): z.infer<typeof report> => ({ atMs, fingerprints }),
      async (err: unknown) => {
        const text = await index.command<string | null>('HGET', 'holdings', id);
        const last = report.parse(text ? JSON.parse(text) : { atMs: 0, fingerprints: [] });
        if (!last.failingSinceMs) log.warn({ err, nodeId: id }, 'a node did not say what it holds');
        return { ...last, failingSinceMs: last.failingSinceMs ?? atMs };
      },
    );
    await index.command('HSET', 'holdings', id, JSON.stringify(known));
    for (const each of known.fingerprints) holdings.held.add(each);
    const untilMs = (known.failingSinceMs ?? -Infinity) + options.silentMs;
    if (untilMs <= atMs) return;
    const downSinceMs = silentSince ? Date.parse(silentSince) + MARGIN_MS : Infinity;
    holdings.silent.push({ nodeId: id, answeredAtMs: known.atMs, downSinceMs, untilMs });
  });

  const listed = new Set(nodes.map(({ id }) => id));
  for (const id of await index.command<string[]>('HKEYS', 'holdings')) {
    if (!listed.has(id)) await index.command('HDEL', 'holdings', id);
  }
  return holdings;
}

/**
 * Each answer must reach back to when the first node was asked, or a blob that passed from one
 * node to another in between could be in neither's.
 */
async function ask({ bus, options }: Parts, nodeId: string, startedAt: number): Promise<number[]> {
  const elapsedMs = () => Math.ceil(performance.now() - startedAt);
  const fingerprints: number[] = [];
  let after: string | undefined;
  for (let late = 0; late < TRIES;) {
    const withinMs = 2 * elapsedMs() + options.graceMs;
    const { digests, more } = await bus.call(vmHostCalls.holdings, { withinMs, after }, nodeId);
    if (elapsedMs() > withinMs) {
      late++;
      continue;
    }
    for (const digest of digests) fingerprints.push(fingerprint(digest));
    if (!more) return fingerprints;
    const last = digests.at(-1) ?? '';
    if (last <= (after ?? '')) throw new Error('its pages are not in order');
    after = last;
  }
  throw new Error('its answers came too late');
}
