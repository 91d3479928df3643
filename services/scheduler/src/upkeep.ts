import { setTimeout as sleep } from 'node:timers/promises';
import type { Heartbeat } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import { inSpan, type Logger } from '@offshoot/telemetry';
import { clearFork } from './fork';
import type { Parts } from './parts';
import { isAtRest } from './record';
import { deleteRecord, pauseRecord } from './transitions';

const DEADLINE_CHECK_MS = 200;
const SETTLE_EVERY_MS = 1000;
/** After a timeout's pause or delete fails, say on a full disk. */
const EXPIRY_RETRY_MS = 10_000;
const RECONCILE_WAIT_MS = 2000;

/** What the scheduler does unasked: timeouts, and mending records after faults. */
export class Upkeep {
  private readonly loops: Repeating[];
  /** Work in progress, by what it is for. One slow node or sandbox holds up no other. */
  private readonly active = new Map<string, Promise<void>>();
  private readonly unreconciled = new Set<string>();
  private readonly mourned = new Set<string>();

  constructor(
    private readonly parts: Parts,
    private readonly log: Logger,
  ) {
    this.loops = [
      repeat('checking deadlines', DEADLINE_CHECK_MS, log, () => this.expireOverdue()),
      repeat('settling records', SETTLE_EVERY_MS, log, () => this.settleAll()),
    ];
  }

  /** A node's first heartbeat waits a little for its records, so that they are right once it is ready. */
  async hear(beat: Heartbeat): Promise<void> {
    const { id } = beat.status;
    if (!this.parts.nodes.hear(beat)) return;
    this.log.info({ nodeId: id, pid: beat.status.pid }, 'node registered');
    this.mourned.delete(id);
    this.unreconciled.add(id);
    await Promise.race([this.reconcile(id), sleep(RECONCILE_WAIT_MS)]);
  }

  async stop(): Promise<void> {
    await Promise.all(this.loops.map((loop) => loop.stop()));
  }

  private async expireOverdue(): Promise<void> {
    for (const id of await this.parts.records.overdue(new Date())) {
      void this.start(`timeout of ${id}`, () => this.expire(id), EXPIRY_RETRY_MS);
    }
  }

  private expire(id: string): Promise<void> {
    const { parts } = this;
    return parts.settler.turns.run(id, async () => {
      const record = await parts.records.find(id);
      // It may have been paused or extended while this waited for its turn.
      const { state, deadline, onTimeout } = record?.sandbox ?? {};
      if (!record || state !== 'running' || !deadline || Date.parse(deadline) > Date.now()) return;
      const end = onTimeout === 'pause' ? pauseRecord : deleteRecord;
      await inSpan('scheduler.timeout', () => end(parts, record, { cause: 'its timeout passed' }));
    });
  }

  private async settleAll(): Promise<void> {
    const { bus, nodes, records, settler } = this.parts;
    if (!bus.connected) return nodes.excuseSilence();
    for (const id of nodes.dead().filter((each) => !this.mourned.has(each))) {
      this.log.warn({ nodeId: id }, 'node has been silent for a whole lease');
      this.mourned.add(id);
      this.unreconciled.add(id);
    }
    for (const id of this.unreconciled) void this.reconcile(id);
    for (const id of await records.openForks()) {
      void this.start(`clearing fork ${id}`, () => clearFork(this.parts, id));
    }
    for (const id of (await records.unsettled()).filter((each) => !settler.turns.busy(each))) {
      const check = () => settler.check(id, ({ sandbox }) => !isAtRest(sandbox.state));
      void this.start(`settling ${id}`, check);
    }
  }

  private reconcile(nodeId: string): Promise<void> {
    return this.start(`reconciling node ${nodeId}`, async () => {
      this.unreconciled.delete(nodeId);
      await this.parts.settler.reconcile(nodeId).catch((error: unknown) => {
        this.unreconciled.add(nodeId);
        throw error;
      });
    });
  }

  /** Starts `work` unless it is in progress, or failed less than `backOffMs` ago. Never rejects. */
  private start(
    what: string,
    work: () => Promise<void>,
    backOffMs = SETTLE_EVERY_MS,
  ): Promise<void> {
    const running =
      this.active.get(what) ??
      work()
        .catch((err: unknown) => {
          this.log.warn({ err }, `${what} failed, and will be retried`);
          return sleep(backOffMs);
        })
        .finally(() => this.active.delete(what));
    this.active.set(what, running);
    return running;
  }
}
