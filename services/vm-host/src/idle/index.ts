import type { Bus } from '@offshoot/bus';
import { schedulerCalls } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { hostMemory } from '../capacity';
import type { Roster } from '../roster';
import { IdleWatch } from './idle-watch';
import { probe } from './probe';

const ROUND_MS = 250;
const USUAL_SHARE = 0.1;

/** Parks idle sandboxes by their policies, and any of them with less than `belowMib` available. */
export function parkIdle(
  bus: Bus,
  roster: Roster,
  belowMib: number | undefined,
  log: Logger,
): Repeating {
  const shortMib = belowMib ?? USUAL_SHARE * hostMemory().memoryTotalMib;
  const watch = new IdleWatch({
    guests: () =>
      roster.all().map(({ sandboxId, epoch, machine }) => ({
        ...{ sandboxId, epoch, attendance: machine.attendance, probe: () => probe(machine) },
        idleMs: machine.confinement.confines.idleMs,
      })),
    isMemoryShort: () => hostMemory().memoryAvailableMib < shortMib,
    park: (lease, cause) => bus.call(schedulerCalls.park, { ...lease, cause }),
    log,
  });
  return repeat('watching for idle sandboxes', ROUND_MS, log, () =>
    Promise.resolve(roster.size > 0 ? watch.round() : undefined),
  );
}
