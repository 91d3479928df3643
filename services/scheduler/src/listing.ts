import {
  MAX_PAGE_BYTES,
  type ParsedRequestOf,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import type { Records } from './records';

const SCAN_PAGE = 200;

/** A list with a rare filter returns a short page and a cursor rather than read on for ever. */
const MAX_SCANNED = 5000;

/** Oldest first. */
export async function listSandboxes(
  records: Records,
  project: string,
  request: ParsedRequestOf<'sandbox.list'>,
): Promise<ResultOf<'sandbox.list'>> {
  const { state, labels = {}, template, groupId, createdSince } = request;
  const { newestFirst, limit, after } = request;
  await records.whole();
  const matches = (sandbox: Sandbox) =>
    sandbox.state !== 'deleted' &&
    (state === undefined || sandbox.state === state) &&
    (groupId === undefined || sandbox.group?.id === groupId) &&
    (template === undefined || sandbox.template === template) &&
    (createdSince === undefined || Date.parse(sandbox.createdAt) >= Date.parse(createdSince)) &&
    Object.entries(labels).every(([name, value]) => sandbox.labels[name] === value);
  const sandboxes: Sandbox[] = [];
  let [cursor, bytes] = [after, 0];
  for (let scanned = 0; scanned < MAX_SCANNED; scanned += SCAN_PAGE) {
    const page = await records.entriesOf(project, SCAN_PAGE, { after: cursor, newestFirst });
    const found = await Promise.all(page.map((entry) => records.find(entry.replace(/.* /, ''))));
    for (const [index, record] of found.entries()) {
      if (record && matches(record.sandbox)) {
        bytes += Buffer.byteLength(JSON.stringify(record.sandbox));
        if (sandboxes.length === limit || bytes > MAX_PAGE_BYTES)
          return { sandboxes, next: cursor ?? null };
        sandboxes.push(record.sandbox);
      }
      cursor = page[index];
    }
    if (page.length < SCAN_PAGE) return { sandboxes, next: null };
  }
  return { sandboxes, next: cursor ?? null };
}
