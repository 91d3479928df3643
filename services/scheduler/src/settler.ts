import type { Bus } from '@offshoot/bus';
import { OffshootError, silenceOf, vmHostCalls, type MachineStatus } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Change } from './change';
import { isStored, withLatest } from './lineage';
import type { Node, Nodes } from './nodes';
import { isAtRest, leaseOf, type SandboxRecord } from './record';
import { Conflict, type Conditions, type Records } from './records';

/** Each conflict means that another operation got ahead, so only a flood reaches this. */
const MAX_CONFLICTS = 100;

/** Why a sandbox that should recover by itself cannot, as an addition to its cause. */
function obstacle({ sandbox, snapshots }: SandboxRecord, silent: boolean): string {
  if (sandbox.onLost !== 'recover' || snapshots.stored) return '';
  if (!snapshots.latest) return '; it has no pause or checkpoint to recover from';
  return silent ? '; no snapshot of it had reached the object store' : '';
}

/**
 * How a record must change to match what its node says, or with `silent`, the node's death. Null if
 * it matches already.
 */
export function changeToMatch(
  record: SandboxRecord,
  status: MachineStatus,
  silent = false,
): Change | null {
  const { sandbox, resuming, loss } = record;
  const { state, nodeId } = sandbox;
  if (status.state === 'running') return state === 'running' ? null : { state: 'running' };
  if (status.state === 'paused') {
    const cause = state === 'pausing' ? sandbox.cause : 'its node stopped';
    const { snapshotId: id, at, diskOnly } = status;
    const earlier = resuming?.snapshots ?? record.snapshots;
    const snapshots = withLatest(earlier, { id, originId: nodeId, capturedAt: at, diskOnly });
    return { state: 'paused', cause, stoppedAt: at, notes: { snapshots } };
  }
  if (state === 'lost') return silent ? null : { notes: { loss: 'ended' } };
  if (state === 'starting') {
    return { state: 'deleted', cause: 'it did not start', notes: { abandoned: true } };
  }
  if (state === 'resuming') {
    // A failed resume leaves the sandbox as it was, except that its old epoch is over for good.
    const back = { nodeId: resuming?.fromNodeId ?? nodeId };
    if (!resuming?.rewinds) return { ...back, state: 'paused' };
    return { ...back, state: 'lost', notes: { loss: loss === 'silence' ? 'ended' : loss } };
  }
  return {
    state: 'lost',
    cause: status.cause + obstacle(record, silent),
    stoppedAt: status.at ?? undefined,
    notes: { loss: silent ? 'silence' : 'ended', moving: null },
  };
}

const timestampOf = (ms: number | undefined) =>
  ms === undefined ? undefined : new Date(ms).toISOString();

/**
 * Makes records tell the truth. Every operation writes its intent before it acts, so whatever cuts
 * it short, one question to the node says how it ended.
 */
export class Settler {
  private readonly turns = new KeyedQueue();

  constructor(
    private readonly bus: Bus,
    private readonly records: Records,
    private readonly nodes: Nodes,
    private readonly log: Logger,
  ) {}

  /**
   * Runs `work` once no other operation has the sandbox. The turn is only taken by its first write,
   * so `work` runs again if another replica's got there first.
   */
  turn<T>(id: string, work: (record: SandboxRecord | null) => Promise<T> | T): Promise<T> {
    return this.turns.run(id, async () => {
      for (let conflicts = 0; ; conflicts++) {
        try {
          return await work(await this.records.whenFree(id));
        } catch (error) {
          if (!(error instanceof Conflict) || conflicts === MAX_CONFLICTS) throw error;
        } finally {
          this.records.release(id);
        }
      }
    });
  }

  /** Like `turn`, for a sandbox that the project must have. */
  turnOf<T>(project: string, id: string, work: (record: SandboxRecord) => Promise<T> | T) {
    return this.turn(id, async (record) => {
      if (record?.sandbox.project === project) return work(record);
      await this.records.get(project, id);
      throw new Conflict(id);
    });
  }

  /** Like `turnOf`, on a record that is at rest. */
  inTurn<T>(project: string, id: string, work: (record: SandboxRecord) => Promise<T> | T) {
    return this.turnOf(project, id, async (record) => work(await this.atRest(record)));
  }

  /** Whether an operation of this replica has the sandbox's turn, or waits for it. */
  busy(id: string): boolean {
    return this.turns.busy(id);
  }

  atRest(record: SandboxRecord): Promise<SandboxRecord> {
    return isAtRest(record.sandbox.state) ? Promise.resolve(record) : this.settle(record);
  }

  /** Takes the sandbox's turn, and checks it. */
  async check(id: string): Promise<void> {
    await this.turn(id, (record) => record && this.settle(record));
  }

  /** Checks a record against its node. The caller has the sandbox's turn. */
  async settle(record: SandboxRecord, conditions: Conditions = {}, quiet = false) {
    const { state, nodeId } = record.sandbox;
    if (state === 'deleted' || (state === 'lost' && record.loss === 'ended')) return record;
    if (state === 'paused' || (state === 'lost' && record.loss === 'stranded')) {
      return this.followOrigin(record);
    }
    const node = await this.nodes.find(nodeId);
    const dead = node?.dead ?? true;
    if (node?.silent && !dead) throw silenceOf(nodeId);
    if (dead) conditions = { ...conditions, ifDead: nodeId };
    if (state === 'deleting') {
      if (!dead) await this.bus.call(vmHostCalls.destroy, leaseOf(record), nodeId);
      const stoppedAt = dead ? timestampOf(node?.seenMs) : undefined;
      return this.records.save(record, { state: 'deleted', stoppedAt }, conditions);
    }
    const status: MachineStatus = dead
      ? { state: 'gone', cause: `node ${nodeId} stopped answering`, at: null }
      : await this.bus.call(vmHostCalls.status, leaseOf(record), nodeId);
    const change = changeToMatch(record, status, dead);
    if (!change) return record;
    if (status.state === 'gone') change.stoppedAt ??= lastAliveAt(node);
    change.quiet = quiet && change.state === 'deleted';
    const settled = await this.records.save(record, change, conditions);
    return settled.sandbox.state === 'paused' ? this.followOrigin(settled) : settled;
  }

  /**
   * Puts an intent right after its step has failed, or else throws that failure. With `retrying`,
   * the turn is kept, and a sandbox that did not start is not announced as deleted.
   */
  afterFailure(intent: SandboxRecord, failure: unknown, { retrying = false } = {}) {
    return this.settle(intent, { hold: retrying }, retrying).catch((err: unknown) => {
      if (err instanceof Conflict) throw err;
      this.log.warn({ err, sandboxId: intent.sandbox.id }, 'a record will be settled later');
      throw OffshootError.from(failure);
    });
  }

  /** Takes back the intent of a start that was never sent, and keeps the turn. */
  withdraw(intent: SandboxRecord): Promise<SandboxRecord> {
    const change = changeToMatch(intent, { state: 'gone', cause: '', at: null });
    return this.records.save(intent, { ...change, quiet: true }, { hold: true });
  }

  /** A pause that only its node has is lost while that node is dead. */
  private async followOrigin(record: SandboxRecord): Promise<SandboxRecord> {
    const { sandbox, snapshots } = record;
    const originId = snapshots.latest?.originId ?? sandbox.nodeId;
    const stranded = !isStored(snapshots) && (await this.nodes.isDead(originId));
    if (stranded === (sandbox.state === 'lost')) return record;
    if (!stranded) return this.records.save(record, { state: 'paused', cause: null });
    const cause = `node ${originId} stopped answering before it had uploaded the last pause`;
    const change: Change = { state: 'lost', cause, notes: { loss: 'stranded' } };
    return this.records.save(record, change, { ifDead: originId });
  }
}

/** The last moment at which a guest that vanished with its node is known to have run. */
const lastAliveAt = (node: Node | undefined) =>
  timestampOf(node?.dead ? node.seenMs : node?.leftMs);
