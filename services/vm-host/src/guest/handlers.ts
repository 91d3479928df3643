import type { OwnerHandlers } from '@offshoot/bus';
import type { Caller, ParsedRequestOf } from '@offshoot/contracts';
import type { Poll } from '../idle/attendance';
import type { GuestAccess } from './access';
import { commandOperations } from './commands';
import { fileOperations } from './files';
import type { GuestOperations } from './operations';

const operations: GuestOperations = { ...commandOperations, ...fileOperations };

function pollOf(name: string, request: object): Poll | undefined {
  if (name === 'watch.read') {
    const { watchId, offset, waitMs } = request as ParsedRequestOf<typeof name>;
    return waitMs > 0 ? { key: `watch ${watchId} ${offset}`, waitMs } : undefined;
  }
  if (name !== 'command.read') return undefined;
  const { commandId, stdoutOffset, stderrOffset, waitMs, until } = request as ParsedRequestOf<
    typeof name
  >;
  const key = `command ${commandId} ${stdoutOffset} ${stderrOffset}`;
  return waitMs > 0 && until === 'output' ? { key, commandId, waitMs } : undefined;
}

/** Gives each guest operation the guest that its request names. */
export function guestHandlers(access: GuestAccess): OwnerHandlers<'vm-host'> {
  const handlers = Object.entries(operations).map(([name, operation]) => [
    name,
    (request: { id: string }, caller: Caller) =>
      access<unknown>(
        caller.project,
        request.id,
        (guest, { diskErrors }) => operation(guest, request as never, caller, diskErrors),
        pollOf(name, request),
      ),
  ]);
  return Object.fromEntries(handlers) as OwnerHandlers<'vm-host'>;
}
