import type { OperationName, ParsedRequestOf, ResultOf } from '@offshoot/contracts';
import type { Delivery } from './router';

/** Whoever follows a stream must not keep its sandbox from pausing, or from staying parked. */
export function quietPollOf(name: OperationName, request: object): Delivery<unknown>['poll'] {
  if (name === 'watch.read') {
    const { offset, waitMs } = request as ParsedRequestOf<typeof name>;
    const nothing: ResultOf<typeof name> = { events: [], next: offset, dropped: false };
    return { waitMs, nothing };
  }
  if (name !== 'command.read') return undefined;
  const { stdoutOffset, stderrOffset, waitMs } = request as ParsedRequestOf<typeof name>;
  const empty = (offset: number) => ({ data: '', offset, next: offset, totalBytes: offset });
  const nothing: ResultOf<typeof name> = {
    stdout: empty(stdoutOffset),
    stderr: empty(stderrOffset),
    exit: null,
    done: false,
  };
  return { waitMs, nothing };
}
