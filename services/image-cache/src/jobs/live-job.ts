import { setMaxListeners } from 'node:events';
import { logFailure } from '@offshoot/bus';
import { OffshootError, type ImageReport, type Job, type Template } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import type { JobRecord, JobStore } from './job-store';
import type { JobProgress } from './order';
import { cut, Transcript } from './transcript';
import { Waiters } from './waiting';

/** Readers are woken no more often than this, however much happens. */
const WAKE_MS = 50;
const SAVE_REPORTS_MS = 200;
/** How long aborted work gets to clear up before its job ends without it. */
const WIND_DOWN_MS = 20_000;
const MAX_MESSAGE_LENGTH = 8192;

export const stopping = () => new OffshootError('unavailable', 'image-cache is stopping');

export function countsOf(total: number, reports: readonly ImageReport[]): Job['images'] {
  const failed = reports.filter(({ state }) => state === 'failed').length;
  return { total, succeeded: reports.length - failed, failed };
}

/** A job that this process is running. */
export class LiveJob {
  readonly transcript: Transcript;
  readonly changes = new Waiters();
  readonly ending = new Waiters();
  /** The transcript has only those that are stored, so that a crash takes back none that was read. */
  private readonly reports: ImageReport[];
  private readonly stop = new AbortController();
  private isSuspended = false;
  private wakeTimer: NodeJS.Timeout | undefined;
  private saveTimer: NodeJS.Timeout | undefined;
  private saving = Promise.resolve();
  private isOver = false;

  constructor(
    public record: JobRecord,
    reports: ImageReport[],
    private readonly store: JobStore,
    private readonly log: Logger,
  ) {
    this.transcript = new Transcript(record.restarts);
    this.transcript.reports = reports;
    this.reports = [...reports];
    // Every layer and image in progress listens.
    setMaxListeners(0, this.stop.signal);
  }

  /** Runs the work, and stores how it ended. Never rejects. */
  async run(work: (progress: JobProgress) => Promise<Template | null>): Promise<void> {
    const { signal } = this.stop;
    const abandoned = new Promise<never>((_, reject) => {
      signal.onabort = () => setTimeout(reject, WIND_DOWN_MS, signal.reason).unref();
    });
    let end: Partial<Job> | undefined;
    try {
      end = {
        state: 'succeeded',
        template: await Promise.race([work(this.progress()), abandoned]),
      };
    } catch (thrown) {
      end = this.isSuspended ? undefined : this.failure(thrown);
    }
    this.isOver = true;
    await this.saveReports();
    await (end ? this.finish(end) : this.save({ ...this.record, strikes: 0 }));
  }

  cancel(): void {
    this.stop.abort(new OffshootError('cancelled', 'the job was cancelled'));
  }

  /** Stops the work and leaves the job `running`, for the next process to take up. */
  suspend(): void {
    if (!this.stop.signal.aborted) this.isSuspended = true;
    this.stop.abort(stopping());
    this.wakeAll();
  }

  wakeAll(): void {
    this.changes.wakeAll();
    this.ending.wakeAll();
  }

  private failure(thrown: unknown): Partial<Job> {
    const { aborted } = this.stop.signal;
    const cause = aborted ? (this.stop.signal.reason as unknown) : thrown;
    const error = logFailure(this.log, `job ${this.record.job.id}`, cause).toBody();
    error.message = cut(error.message, MAX_MESSAGE_LENGTH);
    return { state: aborted ? 'cancelled' : 'failed', error };
  }

  private progress(): JobProgress {
    const { transcript } = this;
    const change =
      <Value>(apply: (value: Value) => void) =>
      (value: Value) => {
        if (this.isOver) return;
        apply(value);
        this.changed();
      };
    return {
      signal: this.stop.signal,
      log: change((line) => transcript.add('platform', line)),
      output: change((text) => transcript.add('guest', text)),
      task: change((task) => transcript.setTask(task)),
      dropTask: change((id) => transcript.dropTask(id)),
      reports: () => this.reports,
      report: change((report) => {
        this.reports.push(report);
        this.saveTimer ??= setTimeout(() => void this.saveReports(), SAVE_REPORTS_MS);
      }),
    };
  }

  private changed(): void {
    this.wakeTimer ??= setTimeout(() => {
      this.wakeTimer = undefined;
      this.changes.wakeAll();
    }, WAKE_MS);
  }

  /** What fails to be stored is tried again with the next report. */
  private saveReports(): Promise<void> {
    clearTimeout(this.saveTimer);
    this.saveTimer = undefined;
    this.saving = this.saving.then(async () => {
      const [reports, saved] = [[...this.reports], this.transcript.reports.length];
      if (reports.length === saved) return;
      try {
        await this.store.saveReports(this.record.job.id, reports, saved);
        this.show(reports);
      } catch (err) {
        this.log.warn({ err }, "a job's reports cannot be stored");
      }
    });
    return this.saving;
  }

  private show(reports: ImageReport[]): void {
    const { job } = this.record;
    this.transcript.reports = reports;
    const images = job.images && countsOf(job.images.total, reports);
    this.record = { ...this.record, job: { ...job, images } };
    this.changed();
  }

  private async finish(end: Partial<Job>): Promise<void> {
    this.show(this.reports);
    const job = { ...this.record.job, ...end, endedAt: new Date().toISOString() };
    const record = { ...this.record, job, sealedOrder: null };
    await this.store
      .saveLog(job.id, this.transcript.toSaved())
      .catch((err: unknown) => this.log.warn({ err }, "a job's log cannot be stored"));
    await this.save(record);
    this.record = record;
  }

  /** If this fails the stored job stays `running`, and the next process only repeats it. */
  private save(record: JobRecord): Promise<void> {
    return this.store
      .saveRecord(record)
      .catch((err: unknown) => this.log.error({ err }, "a job's record cannot be stored"));
  }
}
