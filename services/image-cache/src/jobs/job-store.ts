import {
  imageReport,
  job,
  jobLogEntry,
  jobTask,
  OffshootError,
  type ImageReport,
} from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import { z } from 'zod';
import { Sealing } from '../sealing';
import { order, type Order } from './order';

const RECORDS = 'jobs/records';
const REPORTS_PER_PAGE = 256;
const READS_AT_ONCE = 32;

const version = z.literal(1);

const jobRecord = z.object({
  version,
  project: z.string(),
  job,
  /** The order, encrypted for its credentials and build arguments. Null once the job has ended. */
  sealedOrder: z.string().nullable(),
  restarts: z.int(),
  /** Restarts since it last got anywhere or was stopped in good order. */
  strikes: z.int(),
});
export type JobRecord = z.infer<typeof jobRecord>;

const savedLog = z.object({
  version,
  start: z.int(),
  entries: z.array(jobLogEntry),
  tasks: z.array(jobTask),
});
export type SavedLog = z.infer<typeof savedLog>;

const reportPage = z.object({ version, reports: z.array(imageReport) });

const logKey = (id: string) => `jobs/logs/${id}`;
const pageKey = (id: string, page: number) => `jobs/reports/${id}.${page}`;
const pagesOf = (reports: number) => Math.ceil(reports / REPORTS_PER_PAGE);

/** Jobs as the object store holds them: a record, a log once it has ended, and pages of reports. */
export class JobStore {
  private readonly sealing: Sealing;

  constructor(
    private readonly store: ObjectStore,
    clusterToken: string,
    private readonly log: Logger,
  ) {
    this.sealing = new Sealing(clusterToken, 'offshoot job orders 1');
  }

  async records(): Promise<JobRecord[]> {
    const keys = await this.store.list(RECORDS);
    const records: (JobRecord | null)[] = [];
    while (keys.length > 0) {
      const some = keys.splice(0, READS_AT_ONCE);
      records.push(...(await Promise.all(some.map((key) => this.read(key, jobRecord)))));
    }
    return records.filter((record) => record !== null);
  }

  saveRecord(record: JobRecord): Promise<void> {
    return this.write(`${RECORDS}/${record.job.id}`, record);
  }

  readLog(id: string): Promise<SavedLog | null> {
    return this.read(logKey(id), savedLog);
  }

  saveLog(id: string, log: SavedLog): Promise<void> {
    return this.write(logKey(id), log);
  }

  async readReports({ job: { id, images } }: JobRecord): Promise<ImageReport[]> {
    const reports: ImageReport[] = [];
    for (let page = 0; page < pagesOf(images?.total ?? 0); page++) {
      const some = (await this.read(pageKey(id, page), reportPage))?.reports ?? [];
      reports.push(...some);
      if (some.length < REPORTS_PER_PAGE) break;
    }
    return reports;
  }

  /** Stores the reports after the first `saved`. Pages go in order, so a crash leaves no gap. */
  async saveReports(id: string, reports: ImageReport[], saved: number): Promise<void> {
    for (let page = Math.floor(saved / REPORTS_PER_PAGE); page < pagesOf(reports.length); page++) {
      const some = reports.slice(page * REPORTS_PER_PAGE, (page + 1) * REPORTS_PER_PAGE);
      await this.write(pageKey(id, page), { version: 1, reports: some });
    }
  }

  /** The record goes last, so that a removal which a crash cut short is taken up again. */
  async remove({ job: { id, images } }: JobRecord): Promise<void> {
    for (let page = 0; page < pagesOf(images?.total ?? 0); page++) {
      await this.store.delete(pageKey(id, page));
    }
    await this.store.delete(logKey(id));
    await this.store.delete(`${RECORDS}/${id}`);
  }

  /** The result opens only as this job of this project. */
  seal(project: string, id: string, plain: Order): string {
    return this.sealing.seal(JSON.stringify(plain), `${project}/${id}`);
  }

  unseal({ project, job: { id }, sealedOrder }: JobRecord): Order {
    try {
      const text = this.sealing.open(sealedOrder ?? '', `${project}/${id}`);
      return order.parse(JSON.parse(text ?? ''));
    } catch {
      // The cause is left out: it could quote the request, and errors are logged.
      throw new OffshootError(
        'unavailable',
        'a restart cut this job off, and its request cannot be read with the present cluster token: start it again',
      );
    }
  }

  private write(key: string, value: object): Promise<void> {
    return this.store.put(key, Buffer.from(JSON.stringify(value)));
  }

  /** One damaged object, or one from a newer release, must not take every job with it. */
  private async read<T>(key: string, schema: z.ZodType<T>): Promise<T | null> {
    const bytes = await this.store.get(key);
    try {
      return bytes && schema.parse(JSON.parse(bytes.toString()));
    } catch (err) {
      this.log.warn({ err, key }, 'a stored part of a job cannot be read, and is passed over');
      return null;
    }
  }
}
