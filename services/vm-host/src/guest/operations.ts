import type { Caller, OwnedBy, ParsedRequestOf, ResultOf } from '@offshoot/contracts';
import type { GuestClient } from '@offshoot/guest-client';
import type { DiskErrors } from '../machine/disk-errors';

/** The public operations that act inside a guest, each as a translation onto its agent. */
export type GuestOperations = {
  [Name in OwnedBy<'vm-host'>]: (
    guest: GuestClient,
    request: ParsedRequestOf<Name>,
    caller: Caller,
    diskErrors: DiskErrors,
  ) => Promise<ResultOf<Name>>;
};
