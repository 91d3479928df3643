import { OffshootError, type Absence, type ErrorCode } from '@offshoot/contracts';
import { GuestError, type GuestClient, type GuestErrorCode } from '@offshoot/guest-client';
import type { Poll } from '../idle/attendance';
import type { NodeLease } from '../lease/node-lease';
import type { Machine } from '../machine/machine';
import type { Roster } from '../roster';

const MAX_MESSAGE_LENGTH = 1000;

const CODES: Record<GuestErrorCode, ErrorCode> = {
  not_found: 'not_found',
  already_exists: 'already_exists',
  invalid_argument: 'invalid_request',
  permission_denied: 'permission_denied',
  no_space: 'no_space',
  limit_exceeded: 'limit_exceeded',
  wrong_state: 'wrong_state',
  connection_refused: 'connection_refused',
  internal: 'internal',
  protocol: 'internal',
  closed: 'unavailable',
  unresponsive: 'unavailable',
};

/** Runs `work` on a sandbox's guest, if this node runs it for this project. Only a `poll` lets it idle. */
export type GuestAccess = <T>(
  project: string,
  sandboxId: string,
  work: (guest: GuestClient, machine: Machine) => Promise<T>,
  poll?: Poll,
) => Promise<T | Absence>;

export function guestAccess(roster: Roster, nodeLease: NodeLease): GuestAccess {
  return async (project, sandboxId, work, poll) => {
    const absence = (interrupted: boolean): Absence => ({
      absent: true,
      interrupted,
      quietIn: poll && roster.quietIn(project, sandboxId, poll),
    });
    if (roster.find(sandboxId)?.project === project) await nodeLease.whenHeld();
    const tenant = roster.find(sandboxId);
    if (tenant?.project !== project) return absence(false);
    const { machine } = tenant;
    const end = machine.attendance.begin(poll);
    try {
      return await work(machine.guest, machine);
    } catch (error) {
      if (!(error instanceof GuestError)) throw error;
      if (error.code === 'closed') return absence(true);
      throw new OffshootError(CODES[error.code], error.message.slice(0, MAX_MESSAGE_LENGTH));
    } finally {
      end();
    }
  };
}
