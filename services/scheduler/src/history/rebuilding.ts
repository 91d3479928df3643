import { snapshotStoreCalls, type Sandbox, type SnapshotSummary } from '@offshoot/contracts';
import type { Parts } from '../parts';

/**
 * Enters the steps that the object store has of a sandbox. Returns the step that it was at in its
 * `latest` snapshot, and the number of its next one.
 */
export async function restoreSteps(
  { bus, steps }: Pick<Parts, 'bus' | 'steps'>,
  sandbox: Sandbox,
  latest: SnapshotSummary,
): Promise<{ step: number; nextStep: number }> {
  const sandboxId = sandbox.id;
  // The record was stored some time after the capture, and may be of a later step.
  let [last, step] = [sandbox.step ?? 0, 0];
  let after: string | undefined;
  do {
    const page = await bus.call(snapshotStoreCalls.storedSteps, { sandboxId, after });
    await steps.restore(sandboxId, page.steps);
    for (const { number, at, snapshot } of page.steps) {
      last = Math.max(last, number);
      if (snapshot?.id === latest.id || at <= latest.createdAt) step = Math.max(step, number);
    }
    after = page.next ?? undefined;
  } while (after !== undefined);
  // A lower one means that it was rewound.
  return { step: Math.min(step, sandbox.step ?? 0), nextStep: last + 1 };
}
