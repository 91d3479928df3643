import { schedulerCalls, type Sandbox } from '@offshoot/contracts';
import { Catalogue } from './catalogue';
import type { Parts } from './parts';

/** Shows the scheduler a sandbox's pauses and checkpoints, and discards those that it says to. */
export async function review(
  { index, bus }: Parts,
  sandboxId: string,
): Promise<{ sandbox: Sandbox | null; again: boolean; discarded: number }> {
  const catalogue = new Catalogue(index);
  const snapshots = await catalogue.ofSandbox(sandboxId);
  if (snapshots.length === 0) return { sandbox: null, again: false, discarded: 0 };
  const { sandbox, discard, again } = await bus.call(schedulerCalls.review, {
    sandboxId,
    snapshots,
  });
  const shown = discard.filter((id) => snapshots.some(({ manifest }) => manifest.id === id));
  await catalogue.discard(shown);
  return { sandbox, again, discarded: shown.length };
}
