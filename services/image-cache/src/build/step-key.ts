import { fingerprintOf } from '@offshoot/service';
import { identityOf, type Disk } from './disk';

/** Raise it whenever the same step would give other files. */
const VERSION = 1;

/** Names the record of the layers that doing `step` adds to `parent`. Projects share none. */
export function stepKey(project: string, parent: Disk, step: object): string {
  return `build-steps/v${VERSION}/${project}/${fingerprintOf(identityOf(parent), step)}.json`;
}
