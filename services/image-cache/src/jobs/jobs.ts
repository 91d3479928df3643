import {
  derivedId,
  OffshootError,
  type Caller,
  type ImageReport,
  type Job,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { KeyedQueue } from '@offshoot/service';
import { inSpan, type Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import { JobStore, type JobRecord } from './job-store';
import { countsOf, LiveJob, stopping } from './live-job';
import { descriptionOf, type Order, type Work } from './order';
import { pageOf, Transcript } from './transcript';

export const MAX_UNFINISHED = 256;
export const MAX_ENDED = 1000;
export const ENDED_KEPT_MS = 7 * 24 * 3600_000;
/** A job that is cut off more often than this may be what crashes the service. */
export const MAX_STRIKES = 3;
const TRANSCRIPTS_KEPT = 16;
const MAX_LIST_BYTES = 512 * 1024;

/** Sorts by age, and is a page's `next`. */
const placeOf = ({ createdAt, id }: Job) => `${createdAt}/${id}`;

export interface JobsParts {
  store: ObjectStore;
  clusterToken: string;
  work: Work;
  log: Logger;
}

/** Every project's jobs. One that a restart cuts off is taken up by the next process. */
export class Jobs {
  private readonly store: JobStore;
  private readonly live = new Map<string, { job: LiveJob; done: Promise<void> }>();
  private readonly ended = new Map<string, JobRecord>();
  private readonly transcripts = new LRUCache<string, Transcript>({ max: TRANSCRIPTS_KEPT });
  private readonly starts = new KeyedQueue();
  private loading: Promise<void> | undefined;
  private isStopping = false;

  constructor(private readonly parts: JobsParts) {
    this.store = new JobStore(parts.store, parts.clusterToken, parts.log);
  }

  /** Answers once the job is stored and `waitMs` is over or the job has ended. A retry joins it. */
  async start({ project, operationId }: Caller, order: Order): Promise<Job> {
    const id = derivedId(operationId, 'job');
    await this.load();
    const isKnown = () => this.live.has(id) || this.ended.has(id);
    if (!isKnown()) await this.parts.work.check(project, order);
    await this.starts.run(project, async () => {
      if (!isKnown()) await this.create(project, id, order);
    });
    return this.get(project, { id, waitMs: order.request.waitMs });
  }

  async get(project: string, { id, waitMs }: ParsedRequestOf<'job.get'>): Promise<Job> {
    await this.load();
    this.recordOf(project, id);
    if (waitMs > 0) await this.wait(id, 'ending', waitMs);
    return this.recordOf(project, id).job;
  }

  async read(project: string, request: ParsedRequestOf<'job.read'>): Promise<ResultOf<'job.read'>> {
    const { id, offset, reportOffset, waitMs } = request;
    await this.load();
    const page = async () => {
      const record = this.recordOf(project, id);
      const transcript = this.live.get(id)?.job.transcript ?? (await this.transcriptOf(record));
      return transcript.page(record.job, offset, reportOffset);
    };
    const now = await page();
    if (waitMs === 0 || now.eof || now.log.length + now.reports.length > 0) return now;
    await this.wait(id, 'changes', waitMs);
    return page();
  }

  async list(project: string, request: ParsedRequestOf<'job.list'>): Promise<ResultOf<'job.list'>> {
    const { state, limit, after } = request;
    await this.load();
    const rest = [...this.unfinished(), ...this.ended.values()]
      .filter((record) => record.project === project)
      .map(({ job }) => job)
      .filter((job) => (state ?? job.state) === job.state && (!after || placeOf(job) < after))
      .sort((a, b) => (placeOf(a) < placeOf(b) ? 1 : -1));
    const jobs = pageOf(rest.slice(0, limit), 0, MAX_LIST_BYTES);
    const last = jobs.at(-1);
    return { jobs, next: last && jobs.length < rest.length ? placeOf(last) : null };
  }

  async cancel(project: string, id: string): Promise<Job> {
    await this.load();
    this.recordOf(project, id);
    const live = this.live.get(id);
    live?.job.cancel();
    await live?.done;
    const { job } = this.recordOf(project, id);
    if (job.state === 'running') throw stopping();
    return job;
  }

  /** Takes up stored jobs if that is still to do, and removes those that have expired. */
  async sweep(): Promise<void> {
    await this.load();
    const kept = new Map<string, number>();
    const endMs = ({ job }: JobRecord) => Date.parse(job.endedAt ?? job.createdAt);
    for (const record of [...this.ended.values()].sort((a, b) => endMs(b) - endMs(a))) {
      const place = (kept.get(record.project) ?? 0) + 1;
      kept.set(record.project, place);
      if (place <= MAX_ENDED && Date.now() - endMs(record) < ENDED_KEPT_MS) continue;
      if (this.isStopping) return;
      await this.store.remove(record);
      this.ended.delete(record.job.id);
      this.transcripts.delete(record.job.id);
    }
  }

  /** Stops all work, which the next process takes up. Whoever waits is told to retry. */
  async suspend(): Promise<void> {
    this.isStopping = true;
    // Whoever began the load has reported its failure.
    await this.loading?.catch(() => undefined);
    await this.starts.idle();
    const live = [...this.live.values()];
    for (const { job } of live) job.suspend();
    await Promise.all(live.map(({ done }) => done));
  }

  private unfinished(): JobRecord[] {
    return [...this.live.values()].map(({ job }) => job.record);
  }

  private recordOf(project: string, id: string): JobRecord {
    const record = this.live.get(id)?.job.record ?? this.ended.get(id);
    if (record?.project === project) return record;
    throw new OffshootError('not_found', `there is no job ${JSON.stringify(id)}`);
  }

  private async wait(id: string, what: 'changes' | 'ending', forMs: number): Promise<void> {
    if (!this.isStopping) await this.live.get(id)?.job[what].wait(forMs);
    if (this.isStopping && this.live.has(id)) throw stopping();
  }

  private async transcriptOf(record: JobRecord): Promise<Transcript> {
    const { id } = record.job;
    const cached = this.transcripts.get(id);
    if (cached) return cached;
    const transcript = new Transcript(record.restarts, await this.store.readLog(id));
    transcript.reports = await this.store.readReports(record);
    this.transcripts.set(id, transcript);
    return transcript;
  }

  private async create(project: string, id: string, order: Order): Promise<void> {
    if (this.isStopping) throw stopping();
    if (this.unfinished().filter((each) => each.project === project).length >= MAX_UNFINISHED) {
      throw new OffshootError(
        'limit_exceeded',
        `a project has at most ${MAX_UNFINISHED} unfinished jobs`,
      );
    }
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
    const sealedOrder = this.store.seal(project, id, order);
    const record: JobRecord = { version: 1, project, job, sealedOrder, restarts: 0, strikes: 0 };
    await this.store.saveRecord(record);
    this.launch(record, [], () => order);
  }

  /** A failure is tried again by the next caller. */
  private load(): Promise<void> {
    this.loading ??= this.takeUpStored().catch((cause: unknown) => {
      this.loading = undefined;
      throw new OffshootError('unavailable', 'the stored jobs cannot be read', { cause });
    });
    return this.loading;
  }

  private async takeUpStored(): Promise<void> {
    const records = await this.store.records();
    for (const record of records.sort((a, b) => (placeOf(a.job) < placeOf(b.job) ? -1 : 1))) {
      if (record.job.state !== 'running') this.ended.set(record.job.id, record);
      else if (!this.live.has(record.job.id)) await this.resume(record);
    }
  }

  private async resume(stored: JobRecord): Promise<void> {
    const reports = await this.store.readReports(stored);
    const before = stored.job.images;
    const advanced = before !== null && reports.length > before.succeeded + before.failed;
    const record: JobRecord = {
      ...stored,
      job: { ...stored.job, images: before && countsOf(before.total, reports) },
      restarts: stored.restarts + 1,
      strikes: advanced ? 1 : stored.strikes + 1,
    };
    // A full store must not hide every other job. This one then only misses a count.
    await this.store
      .saveRecord(record)
      .catch((err: unknown) => this.parts.log.error({ err }, "a job's record cannot be stored"));
    this.launch(record, reports, () => {
      if (record.strikes <= MAX_STRIKES) return this.store.unseal(record);
      throw new OffshootError(
        'unavailable',
        `image-cache crashed ${record.strikes} times during this job`,
      );
    });
  }

  private launch(record: JobRecord, reports: ImageReport[], order: () => Order): void {
    const { id, kind } = record.job;
    const job = new LiveJob(record, reports, this.store, this.parts.log);
    const running = job.run(async (progress) => {
      if (record.restarts > 0)
        progress.log('image-cache has restarted, and takes this job up again');
      return inSpan(`${kind} job`, () => this.parts.work.run(record.project, order(), progress));
    });
    const done = running.then(() => {
      if (job.record.job.state === 'running') return;
      this.ended.set(id, job.record);
      this.transcripts.set(id, job.transcript);
      this.live.delete(id);
      job.wakeAll();
    });
    this.live.set(id, { job, done });
  }
}
