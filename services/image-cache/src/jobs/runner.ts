import { OffshootError, randomId, type Job } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { counter, inSpan } from '@offshoot/telemetry';
import type { Replicas } from '../replicas';
import type { Claim, Standing } from './job-table';
import { countsOf, LiveJob, stopping, type LiveJobParts } from './live-job';
import { descriptionOf, type Order, type Work } from './order';
import { SealedOrders } from './sealed-orders';

/** A job that is cut off more often than this may be what crashes the service. */
export const MAX_STRIKES = 3;

const takenUp = counter('offshoot.jobs.taken.up', 'Jobs that a replica went on with after a stop');

export interface RunnerParts extends LiveJobParts {
  replicas: Pick<Replicas, 'id' | 'mayJudge' | 'alive'>;
  clusterToken: string;
  work: Work;
}

/** The jobs that this replica runs: those that start here, and those that it finds with no runner. */
export class Runner {
  private readonly live = new Map<string, { job: LiveJob; done: Promise<void> }>();
  /** Claiming a job and entering it in `live` are one step. */
  private readonly claims = new KeyedQueue();
  private readonly orders: SealedOrders;
  isStopping = false;

  constructor(private readonly parts: RunnerParts) {
    this.orders = new SealedOrders(parts.clusterToken);
  }

  get count(): number {
    return this.live.size;
  }

  find(id: string): LiveJob | undefined {
    return this.live.get(id)?.job;
  }

  /** Does nothing if the job exists. */
  create(project: string, id: string, order: Order): Promise<void> {
    return this.claims.run(id, async () => {
      if (this.isStopping) throw stopping();
      const job: Job = {
        id,
        kind: order.kind,
        state: 'running',
        description: descriptionOf(order),
        template: null,
        images: order.kind === 'prepare' ? countsOf(new Set(order.request.images).size, []) : null,
        error: null,
        createdAt: new Date().toISOString(),
        endedAt: null,
      };
      const sealedOrder = this.orders.seal(project, id, order);
      const claim = { project, job, sealedOrder, restarts: 0, strikes: 0, reports: [] };
      const { table, replicas } = this.parts;
      if (await table.create(claim, replicas.id, randomId())) this.launch(claim, () => order);
    });
  }

  /** Stops what was cancelled or has gone to another replica, and takes up what nobody runs. */
  async review(): Promise<void> {
    const before = [...this.live];
    const standings = new Map((await this.parts.table.standings()).map((each) => [each.id, each]));
    for (const [id, { job }] of before) {
      const standing = standings.get(id);
      if (standing?.restarts !== job.record.restarts) job.lose();
      else if (standing.isCancelled) job.cancel();
    }
    for (const standing of standings.values()) {
      if (this.isLeft(standing)) await this.claims.run(standing.id, () => this.takeUp(standing));
    }
  }

  /** Stops all work, and leaves it to another replica or the next process. */
  async suspend(): Promise<void> {
    this.isStopping = true;
    for (const { job } of this.live.values()) job.suspend();
    await this.claims.idle();
    await Promise.all([...this.live.values()].map(({ done }) => done));
  }

  /** One that has our id, but is not running here, was cut off by our own restart. */
  private isLeft({ id, replicaId }: Standing): boolean {
    const { replicas } = this.parts;
    if (this.isStopping || this.live.has(id)) return false;
    if (replicaId === '' || replicaId === replicas.id) return true;
    return replicas.mayJudge && !replicas.alive.some((replica) => replica.id === replicaId);
  }

  private async takeUp(standing: Standing): Promise<void> {
    if (!this.isLeft(standing)) return;
    const claim = await this.parts.table.take(standing, this.parts.replicas.id);
    if (!claim) return;
    takenUp.add();
    this.launch(claim, () => {
      if (claim.strikes <= MAX_STRIKES) return this.orders.open(claim);
      throw new OffshootError(
        'unavailable',
        `image-cache crashed ${claim.strikes} times during this job`,
      );
    });
    if (standing.isCancelled) this.find(standing.id)?.cancel();
  }

  private launch({ sealedOrder, reports, ...record }: Claim, orderOf: () => Order): void {
    const { id, kind } = record.job;
    const job = new LiveJob(record, reports, this.parts);
    if (this.isStopping) job.suspend();
    const running = Promise.resolve().then(() =>
      job.run(async (progress) => {
        progress.signal.throwIfAborted();
        const order = orderOf();
        if (record.restarts > 0)
          progress.log('image-cache has restarted, and takes this job up again');
        return inSpan(`${kind} job`, () => this.parts.work.run(record.project, order, progress));
      }),
    );
    const done = running.then(() => {
      this.live.delete(id);
      job.wakeAll();
    });
    this.live.set(id, { job, done });
  }
}
