import type { Caller, ParsedRequestOf, Sandbox } from '@offshoot/contracts';
import { finishMove } from '../drain';
import type { Parts } from '../parts';
import { Conflict } from '../records';
import { restore } from '../resume';
import { latestOf } from '../sources';
import { isDone, pauseRecord } from '../transitions';
import { lineageAt } from './states';

/**
 * A running sandbox is paused first, as for a move. So if the step cannot be restored, or this is
 * cut short, it goes on as it was.
 */
export function rewind(
  parts: Parts,
  { id, step, queueMs }: ParsedRequestOf<'sandbox.rewind'>,
  caller: Caller,
): Promise<Sandbox> {
  const { project, operationId } = caller;
  return parts.queue.run(queueMs, (ticket) =>
    parts.settler.inTurn(project, id, async (record) => {
      if (isDone(record, caller, 'running') && record.sandbox.step === step) return record.sandbox;
      const snapshots = await lineageAt(parts, record, step);
      await latestOf(parts, record, snapshots);
      const { state, deadline } = record.sandbox;
      if (state === 'running') {
        const cause = `it is going back to step ${step}`;
        record = await pauseRecord(parts, record, { cause, notes: { moving: { deadline } } });
      }
      // The guest that has just stopped counted already.
      const quota = record.moving ? undefined : caller.quota;
      try {
        const how = { ticket, operationId, step, quota };
        return (await restore(parts, record, snapshots, how)).sandbox;
      } catch (error) {
        const now = error instanceof Conflict ? null : await parts.records.find(id);
        if (now?.sandbox.state === 'paused' && now.moving) {
          // Upkeep tries again, and the first failure is the one to report.
          await parts.records
            .save(now, { notes: { operationId: null } }, { hold: true })
            .then((paused) => finishMove(parts, paused))
            .catch(() => undefined);
        }
        throw error;
      }
    }),
  );
}
