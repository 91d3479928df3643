import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import {
  derivedId,
  hasCode,
  imageCacheCalls,
  noSuch,
  OffshootError,
  type Caller,
  type Job,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Redis } from '@offshoot/redis';
import { LRUCache } from 'lru-cache';
import { JobArchive } from './job-archive';
import { JobTable, type JobRecord } from './job-table';
import { stopping } from './live-job';
import { adoptOlderJobs } from './older-jobs';
import type { Order } from './order';
import { Runner, type RunnerParts } from './runner';
import { pageOf, Transcript } from './transcript';

export const MAX_ENDED = 1000;
export const ENDED_KEPT_MS = 7 * 24 * 3600_000;
const TRANSCRIPTS_KEPT = 16;
const MAX_LIST_BYTES = 512 * 1024;
/** How often a caller who waits for another replica's job looks at its record. */
const POLL_MS = 200;
/** Time enough for another replica to take the job up, and for its work to clear up. */
const CANCEL_MS = 60_000;

type Read = ParsedRequestOf<'job.read'>;
type Page = ResultOf<'job.read'>;

/** Sorts by age, and is a page's `next`. */
const placeOf = ({ createdAt, id }: Job) => `${createdAt}/${id}`;

const hasNews = ({ eof, log, reports }: Page) => eof || log.length + reports.length > 0;

export interface JobsParts extends Omit<RunnerParts, 'table' | 'archive'> {
  store: ObjectStore;
  redis: Redis;
  bus: Pick<Bus, 'call'>;
}

/** Every project's jobs, whichever replica runs them. */
export class Jobs {
  readonly runner: Runner;
  private readonly table: JobTable;
  private readonly archive: JobArchive;
  private readonly transcripts = new LRUCache<string, Transcript>({ max: TRANSCRIPTS_KEPT });
  private adoption: Promise<void> | undefined;

  constructor(private readonly parts: JobsParts) {
    this.table = new JobTable(parts.redis, parts.log);
    this.archive = new JobArchive(parts.store, parts.log);
    this.runner = new Runner({ ...parts, table: this.table, archive: this.archive });
  }

  /** Answers once the job is stored and `waitMs` is over or the job has ended. A retry joins it. */
  async start({ project, operationId }: Caller, order: Order): Promise<Job> {
    const id = derivedId(operationId, 'job');
    if (!(await this.table.read(id))) {
      await this.parts.work.check(project, order);
      await this.runner.create(project, id, order);
    }
    return this.get(project, { id, waitMs: order.request.waitMs });
  }

  async get(project: string, { id, waitMs }: ParsedRequestOf<'job.get'>): Promise<Job> {
    for (const deadline = performance.now() + waitMs; ;) {
      const { job } = await this.recordOf(project, id);
      const leftMs = deadline - performance.now();
      if (job.state !== 'running' || leftMs <= 0) return job;
      if (this.runner.isStopping) throw stopping();
      await (this.runner.find(id)?.ending.wait(leftMs) ?? sleep(Math.min(leftMs, POLL_MS)));
    }
  }

  /** Only its runner has the log and the tasks of a job that has not ended. */
  async read(project: string, request: Read): Promise<Page> {
    const { id, offset, reportOffset } = request;
    for (const deadline = performance.now() + request.waitMs; ;) {
      const record = await this.recordOf(project, id);
      const { job } = record;
      if (job.state !== 'running')
        return (await this.transcriptOf(record)).page(job, offset, reportOffset);
      const waitMs = Math.max(0, Math.ceil(deadline - performance.now()));
      const page = await this.askRunner(record, { ...request, waitMs });
      if (page) return page;
      if (this.runner.isStopping) throw stopping();
      if (waitMs > 0) await sleep(Math.min(waitMs, POLL_MS));
      else if ((await this.recordOf(project, id)).job.state === 'running') {
        return { ...new Transcript(0).page(job, 0, 0), next: offset, nextReport: reportOffset };
      }
    }
  }

  /** Null if this replica does not run the job, or has stopped while the caller waited. */
  async readHere({ id, offset, reportOffset, waitMs }: Read): Promise<Page | null> {
    const live = this.runner.find(id);
    if (!live) return null;
    const page = () => live.transcript.page(live.record.job, offset, reportOffset);
    const now = page();
    if (waitMs === 0 || hasNews(now)) return now;
    if (!this.runner.isStopping) await live.changes.wait(waitMs);
    return this.runner.isStopping ? null : page();
  }

  async list(project: string, request: ParsedRequestOf<'job.list'>): Promise<ResultOf<'job.list'>> {
    const { state, limit, after } = request;
    await this.adoptOlder();
    const rest = (await this.table.list(project))
      .filter((job) => (state ?? job.state) === job.state && (!after || placeOf(job) < after))
      .sort((a, b) => (placeOf(a) < placeOf(b) ? 1 : -1));
    const jobs = pageOf(rest.slice(0, limit), 0, MAX_LIST_BYTES);
    const last = jobs.at(-1);
    return { jobs, next: last && jobs.length < rest.length ? placeOf(last) : null };
  }

  async cancel(project: string, id: string): Promise<Job> {
    await this.recordOf(project, id);
    await this.table.cancel(id);
    this.runner.find(id)?.cancel();
    const job = await this.get(project, { id, waitMs: CANCEL_MS });
    if (job.state !== 'running') return job;
    throw new OffshootError('unavailable', 'the job is being cancelled, and has not ended yet');
  }

  /** Removes the jobs that have expired. The record goes last, so that a crash leaves no orphan. */
  async sweep(): Promise<void> {
    await this.adoptOlder();
    for await (const { project, id } of this.table.expired(Date.now() - ENDED_KEPT_MS, MAX_ENDED)) {
      if (this.runner.isStopping) return;
      const record = await this.table.read(id);
      if (record) await this.archive.remove(record.job);
      await this.table.remove(project, id);
      this.transcripts.delete(id);
    }
  }

  removeOrphans(): Promise<void> {
    return this.archive.removeOlderThan(2 * ENDED_KEPT_MS);
  }

  /** Succeeds once for each process. Until then, a job that Redis lacks may yet exist. */
  private adoptOlder(): Promise<void> {
    const { store, log } = this.parts;
    return (this.adoption ??= adoptOlderJobs(store, this.table, this.archive, log).catch(
      (error: unknown) => {
        this.adoption = undefined;
        throw error;
      },
    ));
  }

  private async recordOf(project: string, id: string) {
    const read = () => this.table.read(id);
    const record = (await read()) ?? (await this.adoptOlder().then(read));
    if (record?.project === project) return record;
    throw noSuch('job', id);
  }

  /** Null if it has no runner, or gets another meanwhile: a dead one would leave us waiting. */
  private async askRunner(record: JobRecord & { replicaId: string }, request: Read) {
    const { replicaId, restarts, job } = record;
    if (replicaId === this.parts.replicas.id) return this.readHere(request);
    if (replicaId === '') return null;
    const answer = this.parts.bus
      .call(imageCacheCalls.readJob, request, replicaId)
      .catch((error: unknown) => {
        if (!hasCode(error, 'unavailable')) throw error;
        return null;
      });
    for (;;) {
      const page = await Promise.race([answer, sleep(2 * POLL_MS, undefined)]);
      if (page !== undefined) return page;
      if (this.runner.isStopping || (await this.table.read(job.id))?.restarts !== restarts)
        return null;
    }
  }

  private async transcriptOf({ job, restarts }: JobRecord): Promise<Transcript> {
    const cached = this.transcripts.get(job.id);
    if (cached) return cached;
    const transcript = new Transcript(restarts, await this.archive.readLog(job.id));
    transcript.reports = await this.archive.readReports(job);
    this.transcripts.set(job.id, transcript);
    return transcript;
  }
}
