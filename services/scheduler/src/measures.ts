import { nodeStatus } from '@offshoot/contracts';
import { gauge } from '@offshoot/telemetry';
import type { Parts } from './parts';
import { Upkeep } from './upkeep';

export function measureScheduler({ queue, nodes }: Parts, upkeep: Upkeep): void {
  gauge('offshoot.scheduler.queued', 'Starts that wait for room', () => queue.waiting);
  gauge('offshoot.scheduler.nodes', 'Nodes, by state', async () => {
    const states = (await nodes.census()).map(({ status }) => status.state);
    return nodeStatus.shape.state.options.map(
      (state) => [states.filter((each) => each === state).length, { state }] as const,
    );
  });
  gauge('offshoot.scheduler.guests', 'Sandboxes that have a guest, or are getting one', async () =>
    (await nodes.census()).reduce((sum, { guests }) => sum + guests, 0),
  );
  gauge('offshoot.scheduler.jobs', 'Jobs of upkeep in progress', () => upkeep.jobs);
}
