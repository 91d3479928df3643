import { QUIET_WAIT_MS } from './transport';
import type { Client, JobEvent, JobPosition, StreamOptions } from './types';

export async function* followJob(
  client: Pick<Client, 'call'>,
  { id, offset, reportOffset, wait = true }: JobPosition & { wait?: boolean },
  options?: StreamOptions,
): AsyncGenerator<JobEvent, void> {
  for (let waitMs = 0; ; waitMs = wait ? QUIET_WAIT_MS : 0) {
    const page = await client.call('job.read', { id, offset, reportOffset, waitMs }, options);
    const { job, tasks } = page;
    if (page.dropped) yield { type: 'dropped' };
    for (const { source, text } of page.log) {
      yield source === 'guest' ? { type: 'output', text } : { type: 'log', line: text };
    }
    for (const report of page.reports) yield { type: 'report', report };
    [offset, reportOffset] = [page.next, page.nextReport];
    yield { type: 'progress', job, tasks, position: { id, offset, reportOffset } };
    if (page.eof) yield { type: 'end', job };
    if (page.eof || (!wait && page.log.length + page.reports.length === 0)) return;
  }
}
