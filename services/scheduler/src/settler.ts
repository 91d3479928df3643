import type { Bus } from '@offshoot/bus';
import { vmHostCalls, type MachineStatus } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Nodes } from './nodes';
import { isAtRest, leaseOf, type Change, type SandboxRecord } from './record';
import type { Records } from './records';

/** How a record must change to match what its node says. Null if it matches already. */
export function changeToMatch({ sandbox }: SandboxRecord, status: MachineStatus): Change | null {
  const { state } = sandbox;
  if (status.state === 'running') {
    return state === 'running' ? null : { state: 'running', cause: null };
  }
  if (status.state === 'paused') {
    const cause = state === 'pausing' ? sandbox.cause : 'its node stopped';
    const { snapshotId, at } = status;
    return { state: 'paused', snapshotId, durability: 'node', cause, stoppedAt: at };
  }
  if (state === 'lost') return null;
  if (state === 'starting') return { state: 'deleted', abandoned: true, cause: 'it did not start' };
  // A failed resume leaves the sandbox as it was. Only a lost one has a cause by then.
  if (state === 'resuming') return { state: sandbox.cause === null ? 'paused' : 'lost' };
  return { state: 'lost', cause: status.cause, stoppedAt: status.at ?? undefined };
}

/**
 * Makes records tell the truth. Every operation writes its intent before it acts, so whatever cuts
 * it short, one question to the node says how it ended.
 */
export class Settler {
  /** Changes to one sandbox take turns here. */
  readonly turns = new KeyedQueue();

  constructor(
    private readonly bus: Bus,
    private readonly records: Records,
    private readonly nodes: Nodes,
    private readonly log: Logger,
  ) {}

  /** Checks a record against its node. The caller has the sandbox's turn. */
  async settle(record: SandboxRecord): Promise<SandboxRecord> {
    const { state, nodeId } = record.sandbox;
    if (state === 'paused' || state === 'deleted') return record;
    if (state === 'deleting') {
      if (!this.nodes.isDead(nodeId))
        await this.bus.call(vmHostCalls.destroy, leaseOf(record), nodeId);
      return this.records.save(record, { state: 'deleted' });
    }
    const status: MachineStatus = this.nodes.isDead(nodeId)
      ? { state: 'gone', cause: `node ${nodeId} stopped answering`, at: null }
      : await this.bus.call(vmHostCalls.status, leaseOf(record), nodeId);
    return this.match(record, status);
  }

  /** Applies what a node said. The caller has the sandbox's turn. */
  async match(record: SandboxRecord, status: MachineStatus): Promise<SandboxRecord> {
    const change = changeToMatch(record, status);
    if (!change) return record;
    if (status.state === 'gone') change.stoppedAt ??= this.nodes.lastAliveAt(record.sandbox.nodeId);
    return this.records.save(record, change);
  }

  /** Runs `work` in the sandbox's turn, on a record that is at rest. */
  inTurn<T>(
    project: string,
    id: string,
    work: (record: SandboxRecord) => Promise<T> | T,
  ): Promise<T> {
    return this.turns.run(id, async () =>
      work(await this.atRest(await this.records.get(project, id))),
    );
  }

  atRest(record: SandboxRecord): Promise<SandboxRecord> {
    return isAtRest(record.sandbox.state) ? Promise.resolve(record) : this.settle(record);
  }

  /** Runs the step that `intent` announced. If it fails, the record is put right before it throws. */
  async attempt<T>(intent: SandboxRecord, step: () => Promise<T>): Promise<T> {
    try {
      return await step();
    } catch (error) {
      await this.settle(intent).catch((err: unknown) => {
        this.log.warn({ err, sandboxId: intent.sandbox.id }, 'a record will be settled later');
      });
      throw error;
    }
  }

  /** Takes the sandbox's turn, and checks it if `when` says so. */
  check(id: string, when: (record: SandboxRecord) => boolean = () => true): Promise<void> {
    return this.turns.run(id, async () => {
      const record = await this.records.find(id);
      if (record && when(record)) await this.settle(record);
    });
  }

  /** Checks every record of a node, and ends any guest there that no record accounts for. */
  async reconcile(nodeId: string): Promise<void> {
    await Promise.all((await this.records.onNode(nodeId)).map((id) => this.check(id)));
    if (this.nodes.isDead(nodeId)) return;
    const leases = await this.bus.call(vmHostCalls.leases, {}, nodeId);
    await Promise.all(
      leases.map((lease) =>
        this.turns.run(lease.sandboxId, async () => {
          const sandbox = (await this.records.find(lease.sandboxId))?.sandbox;
          const owned =
            sandbox?.epoch === lease.epoch && !['paused', 'deleted'].includes(sandbox.state);
          if (!owned) await this.bus.call(vmHostCalls.destroy, lease, nodeId);
        }),
      ),
    );
  }
}
