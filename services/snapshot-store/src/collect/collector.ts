import { OffshootError, type CollectionRound } from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import type { BuiltIn } from '../built-in';
import { rootsOfImage } from '../images';
import { Intake } from '../intake';
import { inTurn, type Parts } from '../parts';
import { script } from '../redis-index';
import { tidyDeletions } from './deletion';
import { expireBoots } from './expire-boots';
import { gatherHoldings } from './holdings';
import { sweep } from './sweep';

/** An interrupted upload can be continued for this long, or for the grace period if that is longer. */
const STALE_UPLOAD_MS = 60_000;
const REASONS_SHOWN = 20;

const rounds = counter('offshoot.store.rounds', 'Rounds of the collector');

const IS_DUE = script(`return now - call('GET', 'round-began') >= tonumber(ARGV[1]) and 1 or 0`);
const BEGIN = script(`call('SET', 'round-began', now) return now`);
const SET_BUILT_IN = script(`setRoots('built-in', ARGV[1])`);

/** Deletes the blobs and boot snapshots that nothing needs. One replica at a time runs a round. */
export class Collector {
  private readonly stopped = new AbortController();

  constructor(
    private readonly parts: Parts,
    private readonly builtIn: BuiltIn,
  ) {}

  async runIfDue(): Promise<void> {
    const { index, locks, options } = this.parts;
    const isDue = async () => (await index.run<number>(IS_DUE, options.collectEveryMs)) === 1;
    if (!(await isDue())) return;
    await locks.tryRun('collection', async (lost) => (await isDue()) && this.round(lost));
  }

  /** Waits for any round in progress, and runs another. */
  runNow(): Promise<void> {
    return inTurn(this.parts, 'collection', (lost) => this.round(lost));
  }

  stop(): void {
    this.stopped.abort(new OffshootError('unavailable', 'the service is stopping'));
  }

  /** A round that fails leaves its reason for `store.status`. */
  private async round(lost: AbortSignal): Promise<void> {
    const { index } = this.parts;
    const at = new Date(await index.run<number>(BEGIN)).toISOString();
    const ended = new AbortController();
    const end = () => ended.abort(lost.reason ?? this.stopped.signal.reason);
    for (const signal of [lost, this.stopped.signal]) signal.addEventListener('abort', end);
    const blocked: string[] = [];
    try {
      const round = await inSpan('collect', () => this.collect(blocked, ended.signal));
      await index.command('SET', 'round', JSON.stringify({ at, ...round }));
      rounds.add(1, { outcome: blocked.length > 0 ? 'blocked' : 'done' });
    } catch (error) {
      blocked.unshift(`the round of ${at} failed: ${OffshootError.from(error).message}`);
      rounds.add(1, { outcome: 'failed' });
      throw error;
    } finally {
      this.stopped.signal.removeEventListener('abort', end);
      await index.command('SET', 'blocked', JSON.stringify(blocked));
    }
  }

  private async collect(
    blocked: string[],
    signal: AbortSignal,
  ): Promise<Omit<CollectionRound, 'at'>> {
    const { parts } = this;
    const { index, store, options } = parts;
    await tidyDeletions(parts);
    await inSpan('take in objects', () => new Intake(parts, { rebuild: false, signal }).run());
    const builtIn = (await this.builtIn.refresh()).map(({ image }) => rootsOfImage(image));
    await index.run(SET_BUILT_IN, builtIn.join(' '));
    const holdings = await inSpan('gather holdings', () => gatherHoldings(parts));

    const unknown = await this.unknownObjects();
    for (const key of unknown.slice(0, REASONS_SHOWN)) {
      blocked.push(`${key} cannot be read and may name any blob: mend or remove it`);
    }
    for (const { nodeId, untilMs } of holdings.silent.slice(0, REASONS_SHOWN)) {
      const until = new Date(untilMs).toISOString();
      blocked.push(
        `node ${nodeId} does not answer: what it may hold stays until it does, is removed, or ${until}`,
      );
    }
    const mayDelete = unknown.length === 0;
    const expiredBoots = mayDelete ? await expireBoots(parts, holdings, signal) : 0;
    const totals = await inSpan('sweep blobs', () => sweep(parts, holdings, mayDelete, signal));
    const abortedUploads = await store.abortStaleUploads(
      Math.max(options.graceMs, STALE_UPLOAD_MS * options.timeoutScale),
    );
    return { ...totals, expiredBoots, abortedUploads };
  }

  /** Unreadable objects, but for those that were indexed while they were sound. */
  private async unknownObjects(): Promise<string[]> {
    const { index } = this.parts;
    const unknown: string[] = [];
    for (const key of await index.command<string[]>('HKEYS', 'unreadable')) {
      // An older entry's blobs are among its node's holdings, and a boot snapshot is made anew.
      if (/^(catalogue|boots)\//.test(key)) continue;
      if ((await index.command<number>('HEXISTS', 'roots', key)) === 0) unknown.push(key);
    }
    return unknown.sort();
  }
}
