import { OffshootError } from '../errors';
import type { Sandbox } from './sandbox';

/** The error for a sandbox that an operation needs in another state, such as `running`. */
export function stateError(
  { id, state, cause, snapshotId }: Sandbox,
  needed: string,
): OffshootError {
  const because = cause === null ? '' : `: ${cause}`;
  if (state === 'deleted')
    return new OffshootError('not_found', `sandbox ${id} was deleted${because}`);
  if (state === 'lost') {
    const advice =
      snapshotId === null ? '' : '; resume it with "recover" to return to its last snapshot';
    return new OffshootError('sandbox_lost', `sandbox ${id} is lost${because}${advice}`);
  }
  return new OffshootError('wrong_state', `sandbox ${id} is ${state}, not ${needed}${because}`);
}
