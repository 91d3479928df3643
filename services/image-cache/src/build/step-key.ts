import { createHash } from 'node:crypto';
import { identityOf, type Disk } from './disk';

/** Raise it whenever the same step would give other files. */
const VERSION = 1;

/** Sorts keys, so that the order in which variables were set does not matter. */
const sorted = (_key: string, value: unknown) =>
  typeof value === 'object' && value !== null && !Array.isArray(value)
    ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
    : value;

/** Names the record of the layers that doing `step` adds to `parent`. Projects share none. */
export function stepKey(project: string, parent: Disk, step: object): string {
  const hash = createHash('sha256').update(JSON.stringify([identityOf(parent), step], sorted));
  return `build-steps/v${VERSION}/${project}/${hash.digest('hex')}.json`;
}
