import { OffshootError, type BlobRef } from '@offshoot/contracts';
import type { ChunkStore } from './chunk-store';
import { CHUNK_BYTES, type Origin } from './chunks';
import { Lane } from './lane';
import type { Tallies } from './tally';
import { cutAnswer, OverlongError, type Place } from './transfer';
import { Want, wantId } from './want';

export const URGENT_RUN_CHUNKS = 16;
export const BULK_RUN_CHUNKS = 128;
const URGENT_FETCHES = { all: 64, ofBlob: 16 };
const BULK_FETCHES = { all: 8, ofBlob: 8 };
/** Reading through a small gap in a pack costs less than another request. */
const MAX_GAP_BYTES = 2 * CHUNK_BYTES;
/** How long a guest waits for a bulk fetch to reach its chunk, before fetching that alone. */
const PATIENCE_MS = 500;

/** One request to the origin. */
interface Run {
  source: BlobRef;
  places: (Place & { want: Want })[];
}

const closed = () => new OffshootError('unavailable', 'the cache is closed');

/**
 * Turns wanted chunks into few requests. Urgent and bulk requests have separate limits, so a guest
 * never queues behind a prefetch.
 */
export class Fetcher {
  fetches = 0;
  fetchedBytes = 0;
  private readonly wants = new Map<string, Want>();
  private readonly urgentQueue = new Set<Want>();
  private readonly bulkQueue = new Set<Want>();
  private readonly running = new Set<AbortController>();
  private readonly urgent = new Lane(URGENT_FETCHES, () => this.schedule());
  private readonly bulk = new Lane(BULK_FETCHES, () => this.schedule());
  /** A pack's queued chunks that guests have asked for in this turn of the event loop. */
  private readonly joined: Want[] = [];
  private scheduled = false;
  private closed = false;

  constructor(
    private readonly origin: Origin,
    private readonly store: ChunkStore,
    private readonly stallMs: number | undefined,
    private readonly tallies: Tallies,
  ) {}

  find(blob: BlobRef, chunk: number): Want | undefined {
    return this.wants.get(wantId(blob, chunk));
  }

  /** Joins the fetch of a chunk, or queues one. `fresh` distrusts every copy on the way. */
  request(
    blob: BlobRef,
    chunk: number,
    how: { urgent: boolean; fresh?: boolean },
  ): Promise<Buffer> {
    const { urgent, fresh = false } = how;
    let want = this.find(blob, chunk);
    if (!want || (fresh && !want.fresh)) want = this.claim(new Want(blob, chunk, fresh));
    want.awaited = true;
    this.schedule();
    if (urgent && !want.urgent) {
      if (want.carriers === 0 && !want.copy) this.hurry(want);
      else if (!want.patience) this.bePatient(want);
      if (want.carriers === 0 && want.copy) this.joined.push(want);
    }
    return want.bytes;
  }

  /** Queues a chunk as bulk work. */
  claim(want: Want): Want {
    if (this.closed) this.settle(want, closed());
    else {
      this.wants.set(want.id, want);
      this.tallies.add(want.blob.digest, 'misses');
      this.bulkQueue.add(want);
      this.schedule();
    }
    return want;
  }

  /** Waiting for the end of this turn of the event loop lets neighbours share a request. */
  schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    setImmediate(() => {
      this.scheduled = false;
      this.dispatch();
    });
  }

  close(): void {
    this.closed = true;
    for (const want of [...this.urgentQueue, ...this.bulkQueue]) this.settle(want, closed());
    for (const controller of this.running) controller.abort(closed());
  }

  /** Waits again if, at the pace of the last wait, the chunk comes within the next. */
  private bePatient(want: Want): void {
    const before = want.ride?.run.arrivedBytes ?? 0;
    want.patience = setTimeout(() => {
      const arrived = want.ride?.run.arrivedBytes ?? 0;
      const left = (want.ride?.endsAt ?? Infinity) - arrived;
      if (arrived > before && left <= arrived - before) this.bePatient(want);
      else this.hurry(want);
    }, PATIENCE_MS);
  }

  private hurry(want: Want): void {
    if (want.settled || want.urgent) return;
    want.urgent = true;
    this.bulkQueue.delete(want);
    this.urgentQueue.add(want);
    this.schedule();
  }

  private dispatch(): void {
    for (const want of this.bulkQueue) {
      // A prefetch is of use only if the disk can take it. A reader takes the bytes itself.
      if (!want.awaited && this.store.behind) continue;
      if (this.bulk.admits((want.copy ?? want).blob.digest))
        void this.fetch(this.bulkRun(want), this.bulk);
    }
    // Their pack could not start, and a guest does not queue for it.
    for (const want of this.joined.splice(0)) if (want.carriers === 0) this.hurry(want);
    for (const want of this.urgentQueue) {
      if (this.urgent.admits(want.blob.digest)) void this.fetch(this.urgentRun(want), this.urgent);
    }
  }

  /** The want, and its queued neighbours on both sides. */
  private urgentRun(want: Want): Run {
    const wants = [want];
    for (const step of [1, -1]) {
      for (let chunk = want.chunk + step; wants.length < URGENT_RUN_CHUNKS; chunk += step) {
        const next = this.find(want.blob, chunk);
        if (!next || !this.urgentQueue.has(next) || next.fresh !== want.fresh) break;
        wants.push(next);
      }
    }
    for (const each of wants) this.urgentQueue.delete(each);
    const places = wants.map((each) => ({ want: each, offset: each.offset, length: each.length }));
    return { source: want.blob, places: places.sort((a, b) => a.offset - b.offset) };
  }

  /** The want, and those after it in the queue that follow it in the same source. */
  private bulkRun(first: Want): Run {
    const run: Run = { source: (first.copy ?? first).blob, places: [] };
    let end = (first.copy ?? first).offset;
    for (const want of this.bulkQueue) {
      if (run.places.length === 0 && want !== first) continue;
      const { blob, offset } = want.copy ?? want;
      const follows = offset >= end && offset - end <= (want.copy ? MAX_GAP_BYTES : 0);
      const alike = wantId(blob, 0) === wantId(run.source, 0) && want.fresh === first.fresh;
      if (!follows || !alike || run.places.length === BULK_RUN_CHUNKS) break;
      this.bulkQueue.delete(want);
      run.places.push({ want, offset, length: want.length });
      end = offset + want.length;
    }
    return run;
  }

  private async fetch({ source, places }: Run, lane: Lane): Promise<void> {
    const [first, last] = [places[0], places.at(-1)];
    if (!first || !last) return;
    const controller = new AbortController();
    const { signal } = controller;
    const stalled = () =>
      controller.abort(new OffshootError('unavailable', `the origin of ${source.digest} stalled`));
    const stall = this.stallMs === undefined ? undefined : setTimeout(stalled, this.stallMs);
    this.running.add(controller);
    const slot = lane.enter(source.digest);
    this.fetches++;
    const run = { arrivedBytes: 0 };
    for (const { want, offset, length } of places) {
      want.carriers++;
      want.ride = { run, endsAt: offset + length - first.offset };
    }
    const onBytes = (count: number) => {
      signal.throwIfAborted();
      this.fetchedBytes += count;
      run.arrivedBytes += count;
      stall?.refresh();
      slot.progress();
    };

    try {
      const length = last.offset + last.length - first.offset;
      const answer = this.origin(source, first.offset, length, signal, first.want.fresh);
      // An origin that ignores the signal must not hold its readers, or its place.
      await new Promise((resolve, reject) => {
        signal.addEventListener('abort', () => reject(signal.reason as Error));
        cutAnswer(source.digest, answer, places, onBytes, ({ want }, bytes) => {
          if (this.wants.get(want.id) === want) this.store.put(want.key, bytes);
          this.tallies.add(want.blob.digest, 'fetchedBytes', bytes.length);
          this.settle(want, undefined, bytes);
        }).then(resolve, reject);
      });
    } catch (error) {
      for (const { want } of places) {
        if (error instanceof OverlongError) this.store.drop(want.key);
        this.fail(want, error, lane === this.bulk);
      }
    } finally {
      clearTimeout(stall);
      this.running.delete(controller);
      slot.release();
    }
  }

  private fail(want: Want, error: unknown, inBulk: boolean): void {
    if (--want.carriers > 0 || this.urgentQueue.has(want)) return;
    // A pack is only a copy: whoever waits for the chunk gets it from its own blob.
    if (inBulk && want.copy && want.awaited && !want.urgent && !this.closed) this.hurry(want);
    else this.settle(want, error);
  }

  private settle(want: Want, error: unknown, bytes?: Buffer): void {
    if (want.settled) return;
    want.settled = true;
    clearTimeout(want.patience);
    this.urgentQueue.delete(want);
    this.bulkQueue.delete(want);
    if (this.wants.get(want.id) === want) this.wants.delete(want.id);
    if (bytes) want.resolve(bytes);
    else want.reject(error);
  }
}
