import type { OwnerHandlers } from '@offshoot/bus';
import type { Caller } from '@offshoot/contracts';
import type { GuestAccess } from './access';
import { commandOperations } from './commands';
import { fileOperations } from './files';
import type { GuestOperations } from './operations';

const operations: GuestOperations = { ...commandOperations, ...fileOperations };

/** Gives each guest operation the guest that its request names. */
export function guestHandlers(access: GuestAccess): OwnerHandlers<'vm-host'> {
  const handlers = Object.entries(operations).map(([name, operation]) => [
    name,
    (request: { id: string }, caller: Caller) =>
      access<unknown>(caller.project, request.id, (guest, diskErrors) =>
        operation(guest, request as never, caller, diskErrors),
      ),
  ]);
  return Object.fromEntries(handlers) as OwnerHandlers<'vm-host'>;
}
