import type { Bus } from '@offshoot/bus';
import { schedulerCalls } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Roster } from '../roster';
import { IdleWatch } from './idle-watch';
import { probe } from './probe';
import { Trimmer } from './trimmer';

const ROUND_MS = 250;
const TRIM_ROUND_MS = 4000;

/** Parks idle sandboxes by their policies, and any of them while memory is short. */
export function parkIdle(
  bus: Bus,
  roster: Roster,
  isMemoryShort: () => boolean,
  log: Logger,
): Repeating {
  const watch = new IdleWatch({
    guests: () =>
      roster.all().map(({ sandboxId, epoch, machine }) => ({
        sandboxId,
        epoch,
        attendance: machine.attendance,
        probe: () => probe(machine),
        idleMs: machine.confinement.confines.idleMs,
      })),
    isMemoryShort,
    park: (lease, cause) => bus.call(schedulerCalls.park, { ...lease, cause }),
    log,
  });
  return repeat('watching for idle sandboxes', ROUND_MS, log, () =>
    Promise.resolve(roster.size > 0 ? watch.round() : undefined),
  );
}

export function trimQuiet(roster: Roster, log: Logger): Repeating {
  const trimmer = new Trimmer();
  return repeat('trimming quiet guests', TRIM_ROUND_MS, log, () =>
    trimmer.round(roster.all().map(({ machine }) => machine)),
  );
}
