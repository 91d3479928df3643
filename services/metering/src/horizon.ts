import type { Bus, EventConsumer } from '@offshoot/bus';
import { OffshootError, schedulerCalls } from '@offshoot/contracts';
import type { Documents, RunEntry } from './entries';
import type { Ledger } from './ledger';

type Era = Documents['eras']['eras'][number];

/** How far the runs that have not ended are known to have gone. */
export interface Horizon {
  nowMs: number;
  /** Any later event may be a run's end. */
  handledUntilMs: number;
  /** By node, for those that have fallen silent. */
  lastHeardMs: Map<string, number>;
  eras: Era[];
}

export function knownUntilMs(horizon: Horizon, { nodeId, run }: RunEntry): number {
  const startMs = Date.parse(run.startedAt);
  // A run that is older than the scheduler's records was forgotten with the earlier ones.
  const era = horizon.eras.findLast(({ beganMs }) => beganMs <= startMs) ?? horizon.eras[0];
  return Math.min(
    horizon.nowMs,
    horizon.handledUntilMs,
    horizon.lastHeardMs.get(nodeId) ?? Infinity,
    era === horizon.eras.at(-1) ? Infinity : (era?.heardMs ?? Infinity),
  );
}

/** Follows the scheduler's pulse, which carries the nodes' heartbeats. */
export class Horizons {
  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly ledger: Ledger,
    private readonly events: Pick<EventConsumer, 'handledUntilMs'>,
  ) {}

  /** Notes that the scheduler still has the same records, or that it has new ones. */
  async beat(): Promise<void> {
    const heardMs = Date.now();
    const beganMs = Date.parse((await this.bus.call(schedulerCalls.pulse, {})).beganAt);
    await this.ledger.amend('eras', (found) => {
      const others = found?.eras.filter((era) => era.beganMs !== beganMs) ?? [];
      const eras = [...others, { beganMs, heardMs }].sort((a, b) => a.beganMs - b.beganMs);
      return { version: 1, eras };
    });
  }

  /** Take it before reading the ledger. With no scheduler, time stands where it was last heard. */
  async current(): Promise<Horizon> {
    const nowMs = Date.now();
    const [pulse, stored, handledUntilMs] = await Promise.all([
      this.bus.call(schedulerCalls.pulse, {}).catch(() => undefined),
      this.ledger.document('eras'),
      this.events.handledUntilMs().catch((cause: unknown) => {
        throw new OffshootError('unavailable', 'the events cannot be read just now', { cause });
      }),
    ]);
    const eras = stored?.eras ?? [];
    if (!pulse) {
      const heardMs = Math.min(handledUntilMs, eras.at(-1)?.heardMs ?? 0);
      return { nowMs, handledUntilMs: heardMs, lastHeardMs: new Map(), eras };
    }
    const beganMs = Date.parse(pulse.beganAt);
    if (eras.at(-1)?.beganMs !== beganMs) eras.push({ beganMs, heardMs: nowMs });
    const silent = pulse.silent.map((of) => [of.nodeId, Date.parse(of.lastHeardAt)] as const);
    return { nowMs, handledUntilMs, lastHeardMs: new Map(silent), eras };
  }
}
