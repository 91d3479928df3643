import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, type Heartbeat } from '@offshoot/contracts';
import type { Locks } from '@offshoot/redis';
import { InFlight, repeat, type Repeating } from '@offshoot/service';
import { counter, inSpan } from '@offshoot/telemetry';
import type { Agenda, Job } from './agenda';
import { checkpointRecord } from './captures';
import { applyConfines } from './confine';
import { deleteRecord } from './deletion';
import { finishMove } from './drain';
import { replace } from './groups/members';
import { tendGroup } from './groups/tend';
import type { Heartbeats } from './heartbeats';
import { withFirstStep } from './history/first-step';
import { attentionMs, wantsRecovery, wantsReplacement } from './indexes';
import type { Parts } from './parts';
import { mourn, reconcile } from './reconcile';
import { isAtRest, lacksFirstStep, type SandboxRecord } from './record';
import { recoverRecord } from './resume';
import { pauseParked, pauseRecord } from './transitions';
import { clearFork } from './undo-fork';

const POLL_MS = 200;
const MAX_JOBS = 256;
/** After a failure that is unlikely to pass soon, such as a full disk. */
const RETRY_MS = 10_000;
const RECONCILE_WAIT_MS = 2000;

const deaths = counter(
  'offshoot.scheduler.node_deaths',
  'Nodes that were silent for a whole lease',
);

/** Does what is due for a sandbox, in its turn. */
async function attend(parts: Parts, record: SandboxRecord): Promise<unknown> {
  const { state, parked, deadline, onTimeout, diskOnlyOnTimeout: diskOnly } = record.sandbox;
  if (!isAtRest(state)) return parts.settler.settle(record);
  if (state === 'paused' && record.moving) return finishMove(parts, record);
  // It may have been paused or extended since it was entered.
  if (attentionMs(record) > Date.now()) return;
  if (wantsReplacement(record)) {
    return parts.queue.run(0, (ticket) => replace(parts, record, ticket));
  }
  if (wantsRecovery(record)) {
    return inSpan('scheduler.recover', () =>
      parts.queue.run(0, (ticket) => recoverRecord(parts, record, { ticket })),
    );
  }
  if (deadline === null || Date.parse(deadline) > Date.now()) {
    if (lacksFirstStep(record)) return withFirstStep(parts, record);
    if (record.confining) return applyConfines(parts, record);
    return inSpan('scheduler.checkpoint', () => checkpointRecord(parts, record));
  }
  const why = { cause: 'its timeout passed' };
  return inSpan('scheduler.timeout', () => {
    if (onTimeout === 'delete') return deleteRecord(parts, record, why);
    return parked
      ? pauseParked(parts, record, why, diskOnly)
      : pauseRecord(parts, record, why, { diskOnly });
  });
}

/** What the scheduler does unasked: timeouts, checkpoints, recovery, and mending after faults. */
export class Upkeep {
  private readonly loops: Repeating[];
  /** Work in progress, by what it is for. One slow node or sandbox holds up no other. */
  private readonly active = new InFlight<void>();

  constructor(
    private readonly parts: Parts,
    private readonly agenda: Agenda,
    private readonly heartbeats: Heartbeats,
    private readonly locks: Locks,
  ) {
    this.loops = [
      repeat('reading the agenda', POLL_MS, parts.log, () => this.startDue()),
      repeat('rebuilding the records', POLL_MS, parts.log, () => parts.rebuild.advance()),
    ];
  }

  /** A node's first heartbeat waits a little for its records, so that they are right once it is ready. */
  async hear(beat: Heartbeat): Promise<void> {
    const { id, pid } = beat.status;
    if (!(await this.heartbeats.hear(beat))) return;
    const { log, limits } = this.parts;
    log.info({ nodeId: id, pid }, 'node registered');
    const waitMs = Math.min(RECONCILE_WAIT_MS, limits.leaseMs / 4);
    await Promise.race([this.start({ kind: 'node', id }), sleep(waitMs)]);
  }

  get jobs(): number {
    return this.active.size;
  }

  async stop(): Promise<void> {
    await Promise.all(this.loops.map((loop) => loop.stop()));
  }

  private async startDue(): Promise<void> {
    // A replica that is cut off would only keep the jobs from one that can do them.
    if (!this.parts.bus.connected || this.active.size >= MAX_JOBS) return;
    for (const job of await this.agenda.claim(MAX_JOBS - this.active.size)) void this.start(job);
  }

  /** Starts a job unless it is in progress. Never rejects: what is not done stays on the agenda. */
  private start({ kind, id }: Job): Promise<void> {
    const what = `${kind} ${id}`;
    const work = {
      sandbox: () => this.tendSandbox(id),
      node: () => this.tendNode(id),
      fork: () => clearFork(this.parts, id),
      group: () => tendGroup(this.parts, id),
    }[kind];
    return this.active.share(what, () =>
      work().catch((err: unknown) => {
        this.parts.log.warn({ err }, `the upkeep of ${what} failed, and will be retried`);
      }),
    );
  }

  private async tendSandbox(id: string): Promise<void> {
    const { records, settler } = this.parts;
    if (settler.busy(id)) return;
    const { record, held } = await records.peek(id);
    if (!record) return this.agenda.putOff(id, 0, Infinity);
    if (held) return;
    try {
      await settler.turn(id, (found) => found && attend(this.parts, found));
    } catch (error) {
      // A failure that changed the record has entered it again, perhaps as due at once.
      const after = (await records.find(id)) ?? record;
      const soon = hasCode(error, 'unavailable', 'no_capacity');
      if (attentionMs(after) <= Date.now() + RETRY_MS / 5) {
        await this.agenda.putOff(id, after.sandbox.sequence, soon ? RETRY_MS / 5 : RETRY_MS);
      }
      throw error;
    }
  }

  private async tendNode(id: string): Promise<void> {
    const { nodes, log } = this.parts;
    const node = await nodes.find(id);
    const dead = node?.dead ?? true;
    if (!dead && (node?.doubts === undefined || node.silent)) return;
    await this.locks.tryRun(`node ${id}`, async () => {
      if (node?.dead) {
        log.warn({ nodeId: id }, 'node has been silent for a whole lease');
        deaths.add();
      }
      await (dead ? mourn : reconcile)(this.parts, id);
      await nodes.checked(id, { dead, doubts: node?.doubts });
    });
  }
}
