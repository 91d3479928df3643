import type { ImageReport, Job, JobLogEntry, JobTask, ResultOf } from '@offshoot/contracts';
import type { SavedLog } from './job-archive';

export const MAX_LOG_BYTES = 4 * 2 ** 20;
const MAX_ENTRY_LENGTH = 8192;
const MAX_TASKS = 128;
const MAX_LABEL_LENGTH = 160;
/** For the log and for the reports. With the tasks and the job, a page then fits one message. */
const MAX_PAGE_BYTES = 192 * 1024;
/** Each run of a job has its own range of offsets, so that none is ever given out twice. */
const OFFSETS_PER_RUN = 2 ** 32;

const bytesOf = (value: unknown) => Buffer.byteLength(JSON.stringify(value));

/** At most `length` code units, and never half a character. */
export const cut = (text: string, length: number): string =>
  text.length <= length ? text : text.slice(0, length).replace(/[\ud800-\udbff]$/, '');

/** The items from `start` on that fit in `maxBytes` of JSON, and at least one. */
export function pageOf<T>(items: readonly T[], start: number, maxBytes = MAX_PAGE_BYTES): T[] {
  let end = start;
  for (let bytes = 0; end < items.length; end++) {
    bytes += bytesOf(items[end]);
    if (bytes > maxBytes && end > start) break;
  }
  return items.slice(start, end);
}

/** All that `job.read` shows of a job: the end of its log, its tasks and its reports. */
export class Transcript {
  reports: ImageReport[] = [];
  /** The offset of the first entry. */
  private start: number;
  private entries: JobLogEntry[] = [];
  private bytes = 0;
  private readonly tasks = new Map<string, JobTask>();

  constructor(restarts: number, saved?: SavedLog | null) {
    this.start = saved?.start ?? restarts * OFFSETS_PER_RUN;
    this.entries = saved?.entries ?? [];
    for (const task of saved?.tasks ?? []) this.tasks.set(task.id, task);
  }

  /** A line of the platform's is cut if it is too long, and a guest's output is split. */
  add(source: JobLogEntry['source'], text: string): void {
    for (let rest = text; rest !== '';) {
      const entry = { source, text: cut(rest, MAX_ENTRY_LENGTH) };
      this.entries.push(entry);
      this.bytes += bytesOf(entry);
      rest = source === 'guest' ? rest.slice(entry.text.length) : '';
    }
    if (this.bytes > MAX_LOG_BYTES) this.dropOldest();
  }

  /** When there are too many, the oldest that has ended makes way, or else the new one waits. */
  setTask({ id, label, state, doneBytes, totalBytes }: JobTask): void {
    const key = cut(id, MAX_LABEL_LENGTH);
    if (!this.tasks.has(key) && this.tasks.size >= MAX_TASKS) {
      const tasks = [...this.tasks.values()];
      const idle =
        tasks.find((each) => each.state === 'done' || each.state === 'cached') ??
        (state === 'running' ? tasks.findLast((each) => each.state === 'waiting') : undefined);
      if (!idle) return;
      this.tasks.delete(idle.id);
    }
    const shown = cut(label, MAX_LABEL_LENGTH);
    this.tasks.set(key, { id: key, label: shown, state, doneBytes, totalBytes });
  }

  dropTask(id: string): void {
    this.tasks.delete(id);
  }

  page(job: Job, offset: number, reportOffset: number): ResultOf<'job.read'> {
    const end = this.start + this.entries.length;
    const from = Math.min(Math.max(offset, this.start), end);
    const log = pageOf(this.entries, from - this.start);
    const firstReport = Math.min(reportOffset, this.reports.length);
    const reports = pageOf(this.reports, firstReport);
    const [next, nextReport] = [from + log.length, firstReport + reports.length];
    return {
      job,
      log,
      next,
      dropped: offset < this.start,
      tasks: [...this.tasks.values()],
      reports,
      nextReport,
      eof: job.state !== 'running' && next === end && nextReport === this.reports.length,
    };
  }

  toSaved(): SavedLog {
    return {
      version: 1,
      start: this.start,
      entries: this.entries,
      tasks: [...this.tasks.values()],
    };
  }

  /** Drops an eighth more than it must, so that this is seldom needed. */
  private dropOldest(): void {
    let count = 0;
    while (this.bytes > (MAX_LOG_BYTES * 7) / 8) this.bytes -= bytesOf(this.entries[count++]);
    this.entries = this.entries.slice(count);
    this.start += count;
  }
}
