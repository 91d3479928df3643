import { setMaxListeners } from 'node:events';
import { logFailure } from '@offshoot/bus';
import { OffshootError, type ImageReport, type Job, type Template } from '@offshoot/contracts';
import { untilAborted } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { patiently } from '../patience';
import type { JobArchive } from './job-archive';
import type { JobRecord, JobTable } from './job-table';
import type { JobProgress } from './order';
import { cut, Transcript } from './transcript';
import { Waiters } from './waiting';

/** Readers are woken no more often than this, however much happens. */
const WAKE_MS = 50;
const SAVE_REPORTS_MS = 200;
/** How long aborted work gets to clear up before its job ends without it. */
const WIND_DOWN_MS = 20_000;
const PARTING_MS = 3000;
const MAX_MESSAGE_LENGTH = 8192;

export const stopping = () => new OffshootError('unavailable', 'image-cache is stopping');

export function countsOf(total: number, reports: readonly ImageReport[]): Job['images'] {
  const failed = reports.filter(({ state }) => state === 'failed').length;
  return { total, succeeded: reports.length - failed, failed };
}

export interface LiveJobParts {
  table: JobTable;
  archive: JobArchive;
  log: Logger;
}

/** A job that this process is running. */
export class LiveJob {
  readonly transcript: Transcript;
  readonly changes = new Waiters();
  readonly ending = new Waiters();
  /** The transcript has only those that are stored, so that a crash takes back none that was read. */
  private readonly reports: ImageReport[];
  private readonly stop = new AbortController();
  /** Aborts when this process is done with the job, ended or not. */
  private readonly leaving = new AbortController();
  private isSuspended = false;
  private isLost = false;
  private wakeTimer: NodeJS.Timeout | undefined;
  private saveTimer: NodeJS.Timeout | undefined;
  private saving = Promise.resolve();
  private isOver = false;

  constructor(
    public record: JobRecord,
    reports: ImageReport[],
    private readonly parts: LiveJobParts,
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
    if (this.isLost) return;
    try {
      await (end ? this.finish(end) : this.release());
    } catch (err) {
      // The stored job stays `running`, and whoever takes it up only repeats it.
      this.parts.log.error({ err }, "a job's record cannot be stored");
    }
  }

  cancel(): void {
    this.stop.abort(new OffshootError('cancelled', 'the job was cancelled'));
  }

  /** Stops the work and leaves the job `running`, for another process to take up. */
  suspend(): void {
    if (!this.stop.signal.aborted) this.isSuspended = true;
    this.stop.abort(stopping());
    // Time for a job that has just ended to say so.
    setTimeout(() => this.leaving.abort(stopping()), PARTING_MS).unref();
    this.wakeAll();
  }

  /** Another replica has the job now, so this one stops and stores nothing more. */
  lose(): void {
    this.isLost = this.isSuspended = true;
    const reason = new OffshootError('unavailable', 'another replica has taken the job');
    for (const each of [this.stop, this.leaving]) each.abort(reason);
  }

  wakeAll(): void {
    this.changes.wakeAll();
    this.ending.wakeAll();
  }

  private failure(thrown: unknown): Partial<Job> {
    const { aborted } = this.stop.signal;
    const cause = aborted ? (this.stop.signal.reason as unknown) : thrown;
    const error = logFailure(this.parts.log, `job ${this.record.job.id}`, cause).toBody();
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
      id: this.record.job.id,
      signal: this.stop.signal,
      confirm: async () => {
        if (!(await this.parts.table.isHeld(this.record))) this.lose();
        this.stop.signal.throwIfAborted();
      },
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
        const record = this.counting(reports);
        if (!(await this.parts.table.report(record, reports, saved))) return this.lose();
        this.record = record;
        this.transcript.reports = reports;
        this.changed();
      } catch (err) {
        this.parts.log.warn({ err }, "a job's reports cannot be stored");
      }
    });
    return this.saving;
  }

  private counting(reports: ImageReport[], more: Partial<Job> = {}): JobRecord {
    const { job } = this.record;
    const images = job.images && countsOf(job.images.total, reports);
    return { ...this.record, job: { ...job, images, ...more } };
  }

  private release(): Promise<unknown> {
    const released = this.saveReports().then(() => this.parts.table.release(this.record));
    return untilAborted(released, this.leaving.signal);
  }

  /** It waits out an outage, since readers on other replicas need the log and the reports. */
  private async finish(end: Partial<Job>): Promise<void> {
    const { table, archive, log } = this.parts;
    const { signal } = this.leaving;
    const record = this.counting(this.reports, { ...end, endedAt: new Date().toISOString() });
    await untilAborted(this.saveReports(), signal);
    await patiently(signal, async () => {
      if (await table.isHeld(record))
        await archive.save(record.job.id, this.transcript.toSaved(), this.reports);
    }).catch((err: unknown) => log.warn({ err }, "a job's log cannot be stored"));
    if (!(await patiently(signal, () => table.end(record)))) return;
    this.transcript.reports = this.reports;
    this.record = record;
  }
}
