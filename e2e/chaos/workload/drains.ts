import { hasCode, OffshootError } from '@offshoot/sdk';
import { delay } from '@offshoot/service';
import { Violation } from '../model/violation';
import type { Random } from '../random';
import type { Surroundings } from './subject';

const BETWEEN_MS = [10_000, 45_000] as const;

/** An operator who now and then drains a node, and lets it back in. */
export async function drainNowAndThen(
  { api, context, journal, nodeIds }: Surroundings,
  random: Random,
  signal: AbortSignal,
): Promise<void> {
  for (;;) {
    await delay(random.between(...BETWEEN_MS), signal).catch(() => undefined);
    const id = random.pick(nodeIds());
    if (signal.aborted || id === undefined) return;
    const askedMs = Date.now();
    try {
      await api.call('node.drain', { id }, 0);
    } catch (error) {
      const others = nodeIds().filter((other) => other !== id);
      const isAlone = others.every((other) => context.harms.silenced(other, askedMs));
      const fault =
        (hasCode(error, 'no_capacity') && isAlone) ||
        (hasCode(error, 'no_space') && context.harms.full(askedMs)) ||
        (hasCode(error, 'wrong_state') && context.harms.silenced(id, askedMs));
      if (!(error instanceof OffshootError)) journal.fail(error);
      else if (!error.retryable && !fault && nodeIds().includes(id)) {
        journal.fail(new Violation('bad-error', `node.drain: ${error.code}: ${error.message}`));
      }
    }
    await api.call('node.undrain', { id }).catch((error: unknown) => {
      if (nodeIds().includes(id)) journal.fail(error);
    });
  }
}
