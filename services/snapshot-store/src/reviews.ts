import { schedulerCalls, type Sandbox, type StoredStep } from '@offshoot/contracts';
import { Catalogue } from './catalogue';
import type { Parts } from './parts';

/** Shows the scheduler a sandbox's pauses and checkpoints, and discards those that it says to. */
export async function review(
  { index, bus }: Parts,
  sandboxId: string,
  storing?: string,
): Promise<{ sandbox: Sandbox | null; again: boolean; discarded: number; step?: StoredStep }> {
  const catalogue = new Catalogue(index);
  const { snapshots, storedSteps } = await catalogue.ofSandbox(sandboxId);
  const ids = new Set([...snapshots.map(({ manifest }) => manifest.id), ...storedSteps]);
  if (ids.size === 0) return { sandbox: null, again: false, discarded: 0 };
  const { sandbox, discard, again, step } = await bus.call(schedulerCalls.review, {
    sandboxId,
    snapshots,
    storedSteps,
    storing,
  });
  const shown = discard.filter((id) => ids.has(id));
  await catalogue.discard(shown);
  return { sandbox, again, discarded: shown.length, step };
}
