import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  OffshootError,
  silenceOf,
  vmHostCalls,
  type Bootable,
  type SnapshotAt,
} from '@offshoot/contracts';
import { annotate, counter, currentTraceId, inSpan } from '@offshoot/telemetry';
import type { Change } from './change';
import type { Knocks } from './knocks';
import type { Node, Nodes } from './nodes';
import { NoRoom, rank, whyNot, type Needs } from './placement';
import type { Ticket } from './queue';
import { confinesOf, leaseOf, type SandboxRecord } from './record';
import { Conflict, type Conditions, type Records } from './records';
import type { Settler } from './settler';

/** A fault that this many nodes report is unlikely to be theirs. */
const MAX_FAULTS = 3;
/** Of nodes that looked free, and proved not to be. Any more are left for the next try. */
const MAX_MISSES = 32;

const placements = counter('offshoot.scheduler.placements', 'Starts sent to a node, by outcome');

export interface Start {
  needs: Needs;
  ticket: Ticket;
  from: Bootable | SnapshotAt;
  clone: { env: Record<string, string>; stopProcesses?: boolean } | null;
  /** How many guests start from this snapshot at once. */
  together?: number;
  /** What the intent changes, besides the node. */
  intent: (before: SandboxRecord) => Change;
  /** Tried before any other is considered. */
  firstId?: string;
  /** The node that the guest has just left, which takes it back if no other will. */
  leftId?: string;
  ifFork?: Conditions['ifFork'];
  /** A recovery or a move, which nobody asked for, has none. */
  quota?: Conditions['quota'];
}

/** Finds a node for a guest, and starts it there. */
export class Placer {
  /** Choices that Redis does not have yet, by node. Without them a burst would all choose alike. */
  private readonly unwritten = new Map<string, number>();
  private errands = 0;

  constructor(
    private readonly bus: Bus,
    private readonly records: Records,
    private readonly nodes: Nodes,
    private readonly settler: Settler,
    private readonly knocks: Knocks,
  ) {}

  /** Runs in the sandbox's turn. Fails with `NoRoom` if waiting may help. */
  async start(record: SandboxRecord, start: Start): Promise<SandboxRecord> {
    const { from, clone, together, leftId } = start;
    const tried = new Set<string>();
    const faults: OffshootError[] = [];
    for (;;) {
      const placed = await inSpan('place', () => this.place(record, start, tried));
      if (placed instanceof Error) throw faults.at(-1) ?? this.explain(placed, tried);
      const { intent, incarnation, answers } = placed;
      const { id, nodeId, project, volumes } = intent.sandbox;
      if (!(await answers())) {
        record = await this.settler.withdraw(intent);
        continue;
      }
      const confines = confinesOf(intent.sandbox);
      const request = {
        ...leaseOf(intent),
        incarnation,
        project,
        from,
        clone,
        together,
        confines,
        volumes,
      };
      const attributes = { 'offshoot.sandbox.id': id, 'offshoot.node.id': nodeId };
      try {
        await inSpan('start on node', () => this.bus.call(vmHostCalls.start, request, nodeId), {
          attributes,
        });
      } catch (error) {
        const refused = hasCode(error, 'no_capacity', 'unavailable', 'incompatible', 'no_space');
        placements.add(1, { outcome: refused ? 'refused' : 'failed' });
        // A guest that only moves can stay where it was, whatever is wrong elsewhere.
        const retrying = refused || (leftId ?? nodeId) !== nodeId;
        // No other node is tried until this one has said that the epoch will never run.
        record = await this.settler.afterFailure(intent, error, { retrying });
        if (record.sandbox.state === 'running') return record;
        if (!retrying || record.snapshots.latest?.id !== intent.snapshots.latest?.id) throw error;
        if (!hasCode(error, 'no_capacity')) faults.push(OffshootError.from(error));
        if (faults.length < MAX_FAULTS) continue;
        if (leftId === undefined || tried.has(leftId)) throw error;
        start = { ...start, firstId: leftId };
        continue;
      }
      placements.add(1, { outcome: 'started' });
      const startTraceId = currentTraceId() ?? null;
      return this.records
        .save(intent, { state: 'running', startTraceId })
        .catch(async (error: unknown) => {
          // We lost the turn, so this may be a guest that the records have given up.
          if (error instanceof Conflict) await this.nodes.doubt(nodeId);
          throw error;
        });
    }
  }

  /** The nodes that can take the guest now, best first; or else why there is none. */
  async candidates(needs: Needs, except = new Set<string>()): Promise<Node[] | OffshootError> {
    const ids = [needs.originId, needs.onlyId].filter((id) => id !== undefined);
    const best = (nodes: Node[]) =>
      rank(
        nodes.filter(({ id }) => !except.has(id)),
        needs,
      );
    const sample = await this.nodes.sample(ids, needs.warmKey);
    const sampled = best(sample.nodes);
    if (sampled.length > 0) return sampled;
    if (sample.whole || needs.onlyId !== undefined) return whyNot(sample.nodes, needs);
    const cluster = await this.nodes.census();
    const found = except.size < MAX_MISSES ? best(cluster) : [];
    return found.length > 0 ? found : whyNot(cluster, needs);
  }

  /** Boots and builds are not sandboxes, so no record counts them. Nodes take them in turn. */
  async pickForErrand(): Promise<{ nodeId: string; url: string }> {
    const ready = (await this.nodes.all()).filter(({ status }) => status.state === 'ready');
    const node = ready[this.errands++ % ready.length];
    if (!node) throw new NoRoom('unavailable', 'no node is ready');
    return { nodeId: node.id, url: node.url };
  }

  /** Chooses a node that is not among those `tried`, and saves the intent to start there. */
  private async place(record: SandboxRecord, start: Start, tried: Set<string>) {
    const { needs, ticket, firstId, leftId } = start;
    annotate({ 'offshoot.place.queued_ms': ticket.queuedMs });
    if (firstId !== undefined && !tried.has(firstId)) {
      const admitted = await this.admit(record, start, firstId, tried);
      if (admitted) return admitted;
    }
    for (;;) {
      const found = await this.candidates(needs, leftId ? new Set([...tried, leftId]) : tried);
      if (found instanceof Error) {
        const mayReturn = leftId !== undefined && !tried.has(leftId);
        return (mayReturn ? await this.admit(record, start, leftId, tried) : null) ?? found;
      }
      annotate({ 'offshoot.place.candidates': found.length });
      // Nothing may be awaited between this choice and its entry in `unwritten`.
      const [best] = rank(
        found.map((node) => this.withUnwritten(node)),
        needs,
      );
      const node = best ?? found[0];
      if (!node) continue;
      annotate({ 'offshoot.place.warm': node.warm });
      const admitted = await this.admit(record, start, node.id, tried);
      if (admitted) return admitted;
    }
  }

  private async admit(record: SandboxRecord, start: Start, nodeId: string, tried: Set<string>) {
    const { needs, ticket, leftId, ifFork, quota } = start;
    const count = (by: number) => {
      const total = (this.unwritten.get(nodeId) ?? 0) + by;
      if (total === 0) this.unwritten.delete(nodeId);
      else this.unwritten.set(nodeId, total);
    };
    tried.add(nodeId);
    annotate({ 'offshoot.node.id': nodeId, 'offshoot.place.origin': nodeId === needs.originId });
    const admission = { nodeId, ticket: ticket.id, returning: nodeId === leftId };
    count(1);
    try {
      // The knock travels while Redis syncs the intent, so it adds no round trip.
      const { promptly, answered } = this.knocks.knock(nodeId);
      const answers = async () =>
        (await promptly) ?? ((await this.candidates(needs, tried)) instanceof Error && answered);
      if (this.knocks.wasMissed(nodeId) && !(await answers())) return null;
      const change = { ...start.intent(record), nodeId };
      const admitted = await this.records.admit(record, change, admission, { ifFork, quota });
      return admitted && { ...admitted, answers };
    } finally {
      count(-1);
    }
  }

  /** A node that has room but does not answer is no sign of a full cluster. */
  private explain(refusal: OffshootError, tried: Set<string>): OffshootError {
    const mute = [...tried].find((id) => this.knocks.wasMissed(id));
    if (mute === undefined || !(refusal instanceof NoRoom)) return refusal;
    return new NoRoom('unavailable', silenceOf(mute).message);
  }

  private withUnwritten(node: Node): Node {
    const more = this.unwritten.get(node.id) ?? 0;
    return { ...node, guests: node.guests + more, starting: node.starting + more };
  }
}
