import { OffshootError, type BlobRef, type BuildExit, type Shape } from '@offshoot/contracts';
import type { Action, CopyAction, RunAction } from '@offshoot/dockerfile';
import type { Fence } from '../fence';
import type { LayerCache } from '../layer-cache';
import type { Progress } from '../progress';
import type { Turns } from '../turns';
import { Allowance } from './allowance';
import { deliver, gather } from './copy';
import { identityOf, type Disk } from './disk';
import type { FileTree } from './file-tree';
import type { BuildGuest, GuestParts } from './guest';
import { GuestPool } from './guest-pool';
import { contextShelf, guestShelf } from './select';
import { Spool } from './spool';
import { stepKey } from './step-key';

/** The guest enforces a command's timeout. This much later, we stop believing that it will. */
const GRACE_MS = 60_000;
const SHOWN_OUTPUT_LENGTH = 2000;

export interface RunnerParts extends GuestParts {
  cache: Pick<LayerCache, 'get' | 'put'>;
  turns: Turns;
  fence?: Fence;
  dir: string;
}

export interface StepOrder {
  action: Action;
  disk: Disk;
  /** What a COPY takes its paths from: a stage or an image, or a context. */
  source: { disk: Disk } | { tree: FileTree } | null;
  noCache: boolean;
}

export interface StepResult {
  layers: BlobRef[];
  cached: boolean;
}

const timedOut = (timeoutMs: number) => `timed out after ${timeoutMs / 1000} s`;

function describe({ outcome, exitCode, signal }: BuildExit, timeoutMs: number): string {
  if (outcome === 'timeout') return timedOut(timeoutMs);
  if (outcome === 'out_of_memory') return 'ran out of memory';
  return outcome === 'exited' ? `exited with code ${exitCode}` : `was killed by ${signal}`;
}

/** Takes one build's steps from the cache, or runs them. It is of no use after a failure. */
export class StepRunner {
  private readonly ended = new AbortController();
  private readonly signal: AbortSignal;
  private readonly guests: GuestPool;
  private leaveTurn: () => void = () => undefined;

  constructor(
    private readonly parts: RunnerParts,
    private readonly build: { project: string; shape: Shape; timeoutMs: number },
    private readonly progress: Progress,
  ) {
    this.signal = AbortSignal.any([progress.signal, this.ended.signal]);
    this.guests = new GuestPool(parts, build.shape, this.signal, (line) => progress.log(line));
  }

  async perform(order: StepOrder): Promise<StepResult> {
    const { action } = order;
    try {
      this.signal.throwIfAborted();
      if (action.kind === 'copy') return await this.copy(order, action);
      return await this.cached(order, action, true, () =>
        this.execute(order.disk, (guest) =>
          action.kind === 'run' ? this.run(guest, action) : guest.mkdir(action.path, action.user),
        ),
      );
    } catch (error) {
      throw this.signal.aborted ? this.signal.reason : error;
    }
  }

  async close(): Promise<void> {
    this.leaveTurn();
    await this.guests.close();
  }

  /** The record of `step`, or else what `work` gives, which becomes that record. */
  private async cached(
    { disk, noCache }: StepOrder,
    step: object,
    queues: boolean,
    work: () => Promise<StepResult>,
  ): Promise<StepResult> {
    const key = stepKey(this.build.project, disk, step);
    if (queues && !noCache) await this.takeTurn(key);
    else if (queues) this.leaveTurn();
    const layers = noCache ? null : await this.parts.cache.get(key, this.progress);
    if (layers) return { layers, cached: true };
    const result = await work();
    await this.parts.cache.put(key, result.layers, this.progress);
    return result;
  }

  /**
   * A build gives up a step only once it has queued for its next, so a twin stays behind it all the
   * way, finds every step cached, and boots nothing. No build holds a step while it waits for
   * another, so none can deadlock.
   */
  private async takeTurn(key: string): Promise<void> {
    const next = this.parts.turns.take(key, this.signal);
    this.leaveTurn();
    this.leaveTurn = await next;
  }

  private async execute(disk: Disk, work: (guest: BuildGuest) => Promise<void>) {
    const guest = await this.guests.obtain(disk);
    await work(guest);
    return { layers: await this.guests.commit(guest, disk), cached: false };
  }

  private async run(guest: BuildGuest, action: RunAction): Promise<void> {
    const { timeoutMs } = this.build;
    let tail = '';
    const write = (text: string) => {
      this.progress.output(text);
      tail = (tail + text).slice(-SHOWN_OUTPUT_LENGTH);
    };
    const exit = await this.within(GRACE_MS, () => guest.run(action, timeoutMs, write));
    if (exit.outcome === 'exited' && exit.exitCode === 0) return;
    const shown = tail.replace(/^\p{Surrogate}/u, '').trimEnd();
    const output = shown && `. Its output ended with:\n${shown}`;
    throw new OffshootError('build_failed', `the command ${describe(exit, timeoutMs)}${output}`);
  }

  /**
   * A copy is cached by what it copies. Where getting that takes a boot or a download, it is also
   * cached by where it comes from, if that cannot change.
   */
  private copy(order: StepOrder, action: CopyAction): Promise<StepResult> {
    const { source } = order;
    const { from, context, ...rest } = action;
    if (source && 'disk' in source) {
      const step = { ...rest, from: identityOf(source.disk) };
      return this.cached(order, step, true, () => this.copyByContent(order, action, false));
    }
    return action.sources.every((each) => each.kind === 'url' && each.checksum)
      ? this.cached(order, rest, true, () => this.copyByContent(order, action, false))
      : this.copyByContent(order, action, true);
  }

  private async copyByContent(order: StepOrder, action: CopyAction, queues: boolean) {
    const { signal } = this;
    const { disk, source } = order;
    const what = 'what the step copies';
    const spool = new Spool(this.parts.dir, what, disk.sizeBytes, signal);
    const fence = this.parts.fence?.around(this.build.project);
    const tools = { spool, signal, fence, allowance: new Allowance(what, signal) };
    try {
      const packing = { spool, allowance: new Allowance(what, signal), maxBytes: disk.sizeBytes };
      const shelf =
        source &&
        ('tree' in source
          ? contextShelf(source.tree)
          : guestShelf(await this.guests.obtain(source.disk), packing));
      const parcel = await this.within(0, () => gather(action, shelf, tools));
      if (parcel.parts.length === 0) {
        this.progress.log('no file matches, so nothing is copied');
        return { layers: [], cached: false };
      }
      const { from, context, sources, unpacks, ...target } = action;
      const step = { ...target, content: await parcel.digest() };
      return await this.cached(order, step, queues, () =>
        this.execute(disk, (guest) => this.within(0, () => deliver(guest, action, parcel, spool))),
      );
    } finally {
      await spool.remove();
    }
  }

  /** Holds `work` to the step's timeout. Boots and the storing of layers are not the step's time. */
  private async within<T>(graceMs: number, work: () => Promise<T>): Promise<T> {
    const { timeoutMs } = this.build;
    const expire = () =>
      this.ended.abort(new OffshootError('build_failed', `the step ${timedOut(timeoutMs)}`));
    const timer = setTimeout(expire, timeoutMs + graceMs);
    try {
      return await work();
    } finally {
      clearTimeout(timer);
    }
  }
}
