import { job } from '@offshoot/contracts';
import { Records, type ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import * as z from 'zod';
import { LOGS, REPORTS, type JobArchive } from './job-archive';
import type { JobTable } from './job-table';

const RECORDS = 'jobs/records';

/** A stored format, which is only read. */
const olderRecord = z.object({
  version: z.literal(1),
  project: z.string(),
  job,
  sealedOrder: z.string().nullable(),
  restarts: z.int(),
});

/** Moves to Redis the records that earlier releases kept in the object store. Safe to repeat. */
export async function adoptOlderJobs(
  store: ObjectStore,
  table: JobTable,
  archive: JobArchive,
  log: Logger,
) {
  if ((await store.list(RECORDS)).length === 0) return;
  for (const folder of [LOGS, REPORTS, RECORDS]) {
    for (const key of await store.list(folder)) {
      const body = key.endsWith('.json') ? null : await store.get(key);
      if (!body) continue;
      await store.put(`${key}.json`, body);
      await store.delete(key);
    }
  }
  const records = new Records(store, RECORDS, olderRecord, log);
  for (const { sealedOrder, ...record } of await records.all()) {
    const isRunning = record.job.state === 'running';
    const reports = isRunning ? await archive.readReports(record.job) : [];
    await table.create(
      { ...record, sealedOrder: sealedOrder ?? '', reports },
      '',
      'an earlier release',
    );
    await records.delete(record.job.id);
  }
}
