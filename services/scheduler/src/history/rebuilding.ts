import { snapshotStoreCalls, type Sandbox } from '@offshoot/contracts';
import type { Parts } from '../parts';

/** Enters the steps that the object store has of a sandbox. Returns the number of its next step. */
export async function restoreSteps(
  { bus, steps }: Pick<Parts, 'bus' | 'steps'>,
  { id: sandboxId, step }: Sandbox,
): Promise<number> {
  let last = step ?? 0;
  let after: string | undefined;
  do {
    const page = await bus.call(snapshotStoreCalls.storedSteps, { sandboxId, after });
    await steps.restore(sandboxId, page.steps);
    last = Math.max(last, ...page.steps.map(({ number }) => number));
    after = page.next ?? undefined;
  } while (after !== undefined);
  return last + 1;
}
