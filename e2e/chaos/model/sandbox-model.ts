import type { OffshootError, Sandbox } from '@offshoot/sdk';
import type { Harms } from './harms';
import { Violation } from './violation';

/** A guest's clock is set in a call, which a busy machine delays. */
const MAX_DRIFT_MS = 5000;

/** What a command saw of itself and its guest. */
export interface Probe {
  runs: number;
  hostname: string;
  clockMs: number;
}

export interface Write {
  path: string;
  sizeBytes: number;
  md5: string;
  ackedMs: number;
}

/** An acknowledged snapshot. It holds all that was acknowledged before `atMs`. */
interface Mark {
  atMs: number;
  stored: boolean;
  nodeId: string;
}

/** What a fork's child, or a sandbox made from a named snapshot, starts with. */
export interface Heritage {
  family: string;
  writes: Write[];
  counter: number;
  /** The nodes that may have the only copy of one of its layers. */
  origins: string[];
  atMs: number;
}

export interface ModelContext {
  harms: Harms;
  /** The nodes on which a VMM of this sandbox has been seen since that time. */
  hosts(sandboxId: string, sinceMs: number): string[];
  excuse(sandboxId: string, what: string, fault: string): void;
  now(): number;
}

const first = <T>(items: Iterable<T>, find: (item: T) => string | undefined) =>
  [...items].map(find).find((fault) => fault !== undefined);

/** The fault that may have destroyed some of a named snapshot. */
export const damageTo = (harms: Harms, { family, origins, atMs }: Heritage): string | undefined =>
  harms.damaged(family, '') ?? first(origins, (nodeId) => harms.wiped(nodeId, atMs));

/**
 * All that the platform has promised about one sandbox. Its caller does one thing at a time, and
 * shows it the record after each. A method throws a `Violation` if what it is shown breaks a promise.
 */
export class SandboxModel {
  readonly id: string;
  /** Sandboxes that may share layers of their own: the id of their common ancestor. */
  readonly family: string;
  /** In order. A rewind can only cut off an end of it. */
  writes: Write[];
  /** After a rewind, and until `rewoundTo`: what was acknowledged before this must be there. */
  private keptBeforeMs: number | null = null;
  private readonly undone = new Set<string>();
  private readings: { value: number; atMs: number }[];
  private readonly marks = new Map<string, Mark>();
  private origins: Set<string>;
  private readonly bornMs: number;
  private mournedMs: number | undefined;
  /** When it was last known to be well, and the nodes that its record has named since. */
  private well: { atMs: number; nodes: Set<string> };

  constructor(
    private readonly context: ModelContext,
    public record: Sandbox,
    heritage: Partial<Heritage> & { atMs: number },
  ) {
    this.id = record.id;
    this.family = heritage.family ?? record.id;
    this.bornMs = heritage.atMs;
    this.writes = [...(heritage.writes ?? [])];
    this.readings = [{ value: heritage.counter ?? 0, atMs: 0 }];
    this.origins = new Set(heritage.origins);
    this.well = { atMs: heritage.atMs, nodes: new Set([record.nodeId]) };
  }

  get rewinds(): number {
    return this.record.recovery?.count ?? 0;
  }

  /** It was rewound, and nobody has looked yet how far. */
  get unsure(): boolean {
    return this.keptBeforeMs !== null;
  }

  get counter(): number {
    return this.readings.at(-1)?.value ?? 0;
  }

  /** The fault that may have destroyed some of what it needs. */
  get damage(): string | undefined {
    const { harms } = this.context;
    return (
      harms.damaged(this.family, this.id) ??
      first(this.origins, (nodeId) => harms.wiped(nodeId, this.bornMs))
    );
  }

  heritage(stored: boolean): Heritage {
    const { family, counter } = this;
    const origins = stored ? [] : [...this.origins, ...this.nodes()];
    return { family, writes: [...this.writes], counter, origins, atMs: this.context.now() };
  }

  /** The record, from a `sandbox.get` that was sent at `askedMs`. */
  see(record: Sandbox, askedMs: number): void {
    const before = this.record;
    const rewinds = (record.recovery?.count ?? 0) - this.rewinds;
    if (record.sequence < before.sequence || record.epoch < before.epoch || rewinds < 0) {
      throw new Violation('false-record', `its record went back to sequence ${record.sequence}`);
    }
    if (record.state === 'deleted' || record.state === 'deleting') {
      throw new Violation('unexplained-loss', `it was deleted unasked: ${record.cause}`);
    }
    this.record = record;
    this.well.nodes.add(record.nodeId);
    if (record.epoch !== before.epoch) {
      for (const nodeId of this.nodes()) if (nodeId !== record.nodeId) this.origins.add(nodeId);
    }
    if (record.state === 'lost' && before.state !== 'lost') this.reportedLost(record.cause);
    if (record.recovery && rewinds > 0) this.rewound(record.recovery, rewinds);

    if (record.stored) {
      this.mark(record.stored.snapshotId, Date.parse(record.stored.capturedAt), true);
    }
    if (record.state === 'paused') this.captured(record, askedMs, false);
    if (record.durability === 'store') this.origins.clear();
  }

  /** The reply to a pause or a checkpoint that was sent at `askedMs`. */
  captured(reply: Sandbox, askedMs: number, durable: boolean): void {
    const { snapshotId, durability, recovery, nodeId } = reply;
    if (snapshotId === null || durability === null || (durable && durability !== 'store')) {
      throw new Violation('false-record', `a capture was answered with durability ${durability}`);
    }
    // Otherwise the snapshot may be of a past to which it was taken back meanwhile.
    if ((recovery?.count ?? 0) !== this.rewinds || this.unsure) return;
    this.mark(snapshotId, askedMs, durability === 'store', nodeId);
  }

  /** The guest answered a call that was sent at `askedMs`, and was not rewound meanwhile. */
  answered(askedMs: number): void {
    this.well = { atMs: askedMs, nodes: new Set([...this.hosts(askedMs), this.record.nodeId]) };
  }

  wrote(write: Write): void {
    this.writes.push(write);
  }

  /** `md5` is null if the file is missing. */
  read({ path, md5: written }: Write, md5: string | null): void {
    if (md5 === null) {
      throw new Violation('silent-rewind', `${path} is gone, and no recovery was announced`);
    }
    if (md5 !== written) throw new Violation('wrong-bytes', `${path} is not what was written`);
  }

  counted(value: number): void {
    if (value < this.counter) {
      throw new Violation('silent-rewind', `its counter fell from ${this.counter} to ${value}`);
    }
    this.readings.push({ value, atMs: this.context.now() });
  }

  /** A command that was sent at `askedMs`, perhaps several times under one key, has ended. */
  probed({ runs, hostname, clockMs }: Probe, askedMs: number): void {
    if (runs !== 1) throw new Violation('ran-twice', `one command ran ${runs} times`);
    if (hostname !== this.id) throw new Violation('wrong-identity', `its hostname is ${hostname}`);
    const offMs = Math.max(askedMs - clockMs, clockMs - this.context.now());
    if (offMs > MAX_DRIFT_MS) throw new Violation('wrong-identity', `its clock is ${offMs} ms off`);
  }

  billed(runningSeconds: number): void {
    if (runningSeconds >= 0 && runningSeconds * 1000 <= this.context.now() - this.bornMs) return;
    throw new Violation('bad-usage', `it is billed for ${runningSeconds} s`);
  }

  /** The size of each file that the guest has after a rewind. */
  rewoundTo(sizes: Map<string, number>): void {
    const keptBeforeMs = this.keptBeforeMs ?? Infinity;
    const gap = this.writes.findIndex(({ path, sizeBytes }) => sizes.get(path) !== sizeBytes);
    const [cut, ...later] = gap < 0 ? [] : this.writes.splice(gap);
    if (cut && cut.ackedMs < keptBeforeMs) {
      const kept = new Date(keptBeforeMs).toISOString();
      throw new Violation('lost-write', `${cut.path} is gone, though in a snapshot of ${kept}`);
    }
    // A checkpoint may have caught the first of them half written.
    for (const { path } of later) this.undone.add(path);
    const stray = [...this.undone].find((path) => sizes.has(path));
    if (stray) throw new Violation('lost-write', `it has ${stray}, but not a file before that`);
    this.readings = this.readings.filter(({ atMs }) => atMs < keptBeforeMs);
    this.keptBeforeMs = null;
  }

  /** The record, a call or a command says that the guest is gone. */
  reportedLost(cause: string | null): void {
    if (!cause) throw new Violation('false-record', 'it is lost, with no cause');
    const { harms } = this.context;
    const { atMs } = this.well;
    const fault =
      first(
        this.nodes(),
        (nodeId) =>
          harms.killed(nodeId, this.id, atMs) ??
          harms.lapsed(nodeId, atMs) ??
          harms.full(atMs, nodeId),
      ) ?? this.damage;
    if (!fault) throw new Violation('unexplained-loss', `no fault explains its loss: ${cause}`);
    // Each call tells of the same loss again, until the guest has answered one.
    if (this.mournedMs !== atMs) this.context.excuse(this.id, 'guest lost', fault);
    this.mournedMs = atMs;
  }

  /** A call that was sent at `askedMs` failed for good. The record has been seen since. */
  refused(operation: string, error: OffshootError, askedMs: number, before: Sandbox): void {
    const changed = this.record.sequence !== before.sequence;
    if (error.code === 'sandbox_lost') return this.reportedLost(error.message);
    if (error.code === 'wrong_state' && (changed || this.record.state !== 'running')) return;
    const fault =
      (error.code === 'no_space' && this.context.harms.full(Math.min(askedMs, this.well.atMs))) ||
      (error.code === 'corrupt' && this.damage);
    if (!fault) throw new Violation('bad-error', `${operation}: ${error.code}: ${error.message}`);
    this.context.excuse(this.id, error.code, fault);
  }

  /**
   * The fault that excuses a sandbox that cannot be resumed: one that may have destroyed every
   * acknowledged snapshot of a lost sandbox, or the pause of a paused one.
   */
  beyondRecovery(): string | undefined {
    const { state, snapshotId } = this.record;
    const pause = state === 'paused' && this.marks.get(snapshotId ?? '');
    const faults = (pause ? [pause] : [...this.marks.values()]).map((m) => this.destroyer(m));
    if (faults.includes(undefined)) return undefined;
    return faults[0] ?? (snapshotId === null ? 'no snapshot' : this.damage) ?? this.wipedSince();
  }

  private rewound(recovery: NonNullable<Sandbox['recovery']>, times: number): void {
    this.reportedLost(recovery.cause);
    const capturedMs = Date.parse(recovery.capturedAt);
    let keptBeforeMs = this.bornMs;
    for (const [snapshotId, mark] of this.marks) {
      // Recovery does not wait for a node that is away, and takes what the store has.
      const away = !mark.stored && this.context.harms.lapsed(mark.nodeId, this.well.atMs);
      const fault = this.destroyer(mark) ?? away;
      if (!fault) keptBeforeMs = Math.max(keptBeforeMs, mark.atMs);
      else if (mark.atMs > capturedMs && snapshotId !== this.record.snapshotId) {
        this.context.excuse(this.id, `${mark.stored ? 'stored' : 'unstored'} snapshot lost`, fault);
        this.marks.delete(snapshotId);
      }
    }
    // The announcement must be true too. After two rewinds, it may speak of a time in between.
    if (times === 1) keptBeforeMs = Math.max(keptBeforeMs, capturedMs);
    this.keptBeforeMs = Math.min(keptBeforeMs, this.keptBeforeMs ?? Infinity);
  }

  private mark(snapshotId: string, atMs: number, stored: boolean, nodeId?: string): void {
    const known = this.marks.get(snapshotId);
    this.marks.set(snapshotId, {
      atMs: Math.max(atMs, known?.atMs ?? 0),
      stored: stored || (known?.stored ?? false),
      nodeId: known?.nodeId ?? nodeId ?? this.record.nodeId,
    });
  }

  private destroyer({ stored, nodeId }: Mark): string | undefined {
    const { harms } = this.context;
    if (stored) return harms.damaged(this.family, this.id, 'store');
    return harms.damaged(this.family, this.id) ?? harms.wiped(nodeId, this.bornMs);
  }

  private wipedSince(): string | undefined {
    return first(this.nodes(), (nodeId) => this.context.harms.wiped(nodeId, this.well.atMs));
  }

  private hosts(sinceMs: number): string[] {
    return this.context.hosts(this.id, sinceMs);
  }

  private nodes(): string[] {
    return [...new Set([...this.well.nodes, ...this.hosts(this.well.atMs)])];
  }
}
