import { basename } from 'node:path';
import { imageReport, jobLogEntry, jobTask, type ImageReport, type Job } from '@offshoot/contracts';
import { Records, type ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import * as z from 'zod';

export const LOGS = 'jobs/logs';
export const REPORTS = 'jobs/reports';
const REPORTS_PER_PAGE = 256;

const version = z.literal(1);

const savedLog = z.object({
  version,
  start: z.int(),
  entries: z.array(jobLogEntry),
  tasks: z.array(jobTask),
});
export type SavedLog = z.infer<typeof savedLog>;

const reportPage = z.object({ version, reports: z.array(imageReport) });

const pagesOf = (reports: number) => Math.ceil(reports / REPORTS_PER_PAGE);

/** The bulk of ended jobs, in the object store: a log, and pages of reports. */
export class JobArchive {
  private readonly logs: Records<typeof savedLog>;
  private readonly pages: Records<typeof reportPage>;

  constructor(
    private readonly store: ObjectStore,
    log: Logger,
  ) {
    this.logs = new Records(store, LOGS, savedLog, log);
    this.pages = new Records(store, REPORTS, reportPage, log);
  }

  async save(id: string, log: SavedLog, reports: ImageReport[]): Promise<void> {
    for (let page = 0; page < pagesOf(reports.length); page++) {
      const some = reports.slice(page * REPORTS_PER_PAGE, (page + 1) * REPORTS_PER_PAGE);
      await this.pages.put(`${id}.${page}`, { version: 1, reports: some });
    }
    await this.logs.put(id, log);
  }

  readLog(id: string): Promise<SavedLog | null> {
    return this.logs.get(id);
  }

  async readReports({ id, images }: Job): Promise<ImageReport[]> {
    const reports: ImageReport[] = [];
    for (let page = 0; page < pagesOf(images?.total ?? 0); page++) {
      const some = (await this.pages.get(`${id}.${page}`))?.reports ?? [];
      reports.push(...some);
      if (some.length < REPORTS_PER_PAGE) break;
    }
    return reports;
  }

  async remove({ id, images }: Job): Promise<void> {
    for (let page = 0; page < pagesOf(images?.total ?? 0); page++) {
      await this.pages.delete(`${id}.${page}`);
    }
    await this.logs.delete(id);
  }

  /** For what a loss of Redis has left with no record. */
  async removeOlderThan(ageMs: number): Promise<void> {
    for (const [folder, records] of [
      [LOGS, this.logs],
      [REPORTS, this.pages],
    ] as const) {
      for await (const { key, modifiedAt } of this.store.scan(folder)) {
        if (Date.now() - modifiedAt.getTime() > ageMs) await records.delete(basename(key, '.json'));
      }
    }
  }
}
