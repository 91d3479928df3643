import type { Bus } from '@offshoot/bus';
import { vmHostCalls } from '@offshoot/contracts';
import { requireEpisodes } from '../machine/agent-protocols';
import type { GuestAccess } from './access';

/** The steps of a grade that no public operation covers. The gateway takes them in order. */
export function serveGrading(bus: Bus, access: GuestAccess, nodeId: string): void {
  bus.serve(
    vmHostCalls.beginGrade,
    ({ project, id, user }) =>
      access(project, id, async (guest, { agentProtocol }) => {
        requireEpisodes(agentProtocol);
        const { payload, ...bench } = await guest.call('grade.begin', { id, user });
        return bench;
      }),
    nodeId,
  );
  bus.serve(
    vmHostCalls.sealGrade,
    ({ project, id }) =>
      access(project, id, (guest) => guest.call('grade.seal', {}).then(() => ({}))),
    nodeId,
  );
  bus.serve(
    vmHostCalls.readReward,
    ({ project, id }) =>
      access(project, id, async (guest) => ({ text: (await guest.call('grade.reward', {})).text })),
    nodeId,
  );
}
