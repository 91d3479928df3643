import { isGuestError, type Entry, type GuestClient, type Params } from '@offshoot/guest-client';

/** Undefined if the guest has nothing there. */
export async function entryAt(
  guest: GuestClient,
  place: Params<'file.stat'>,
): Promise<Entry | undefined> {
  try {
    return (await guest.call('file.stat', place)).entry;
  } catch (error) {
    if (isGuestError(error, 'not_found')) return undefined;
    throw error;
  }
}
