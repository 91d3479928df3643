import type { Bus } from '@offshoot/bus';
import { schedulerCalls } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import type { VmmDriver } from '@offshoot/vmm';
import type { Roster } from '../roster';
import type { Guests } from './node-lease';

const LEASES_PER_CALL = 1000;

export interface FencingParts {
  bus: Pick<Bus, 'call'>;
  nodeId: string;
  roster: Roster;
  driver: Pick<VmmDriver, 'killAllBut'>;
  log: Logger;
}

/** What the loss and the return of the node's lease do to its VMMs. */
export class Fencing implements Guests {
  constructor(
    private readonly parts: FencingParts,
    private readonly onThawed: () => void,
  ) {}

  halt(): void {
    for (const { machine } of this.parts.roster.all()) machine.halt();
    this.endOthers();
  }

  async confirm(): Promise<void> {
    const { bus, nodeId, roster, log } = this.parts;
    const unasked = roster.all();
    while (unasked.length > 0) {
      const tenants = unasked.splice(0, LEASES_PER_CALL);
      const leases = tenants.map(({ sandboxId, epoch }) => ({ sandboxId, epoch }));
      const kept = new Set((await bus.call(schedulerCalls.confirm, { nodeId, leases })).kept);
      for (const tenant of tenants.filter(({ sandboxId }) => !kept.has(sandboxId))) {
        log.info({ sandboxId: tenant.sandboxId }, "a guest is no longer its sandbox's");
        void roster.evict(tenant, 'it was given up while its node was away');
      }
    }
  }

  thaw(): void {
    const { roster, log } = this.parts;
    // The warden may have stopped a VMM that was being spawned at the lapse.
    this.endOthers();
    for (const tenant of roster.all()) {
      const { sandboxId, machine } = tenant;
      machine.thaw();
      // In its turn, since a guest's programs must stay frozen until a capture has saved them.
      roster.turns
        .run(sandboxId, () => (roster.find(sandboxId) === tenant ? machine.wake() : undefined))
        .catch((err: unknown) => log.warn({ err, sandboxId }, 'a guest did not wake'));
    }
    this.onThawed();
  }

  /** Pooled VMMs, builds and starts in flight cost little to repeat, and nobody would thaw them. */
  private endOthers(): void {
    const { driver, roster } = this.parts;
    void driver.killAllBut(new Set(roster.all().map(({ machine }) => machine.vm.id)));
  }
}
