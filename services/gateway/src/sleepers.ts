import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import { schedulerCalls, type Lease } from '@offshoot/contracts';
import { detached } from '@offshoot/telemetry';

const ASK_EVERY_MS = 1000;
const BATCH = 5000;

interface Waiter {
  epoch: number;
  end(): void;
}

/** The polls that wait for parked sandboxes to wake. However many there are, they share one question. */
export class Sleepers {
  private readonly waiters = new Map<string, Set<Waiter>>();
  private isAsking = false;

  constructor(private readonly bus: Pick<Bus, 'call'>) {}

  /** True as soon as the sandbox is no longer parked under this epoch, or false after `waitMs`. */
  wait({ sandboxId, epoch }: Lease, waitMs: number): Promise<boolean> {
    return new Promise((resolve) => {
      const waiters = this.waiters.get(sandboxId) ?? new Set();
      const finish = (woke: boolean) => {
        clearTimeout(timer);
        waiters.delete(waiter);
        if (waiters.size === 0) this.waiters.delete(sandboxId);
        resolve(woke);
      };
      const timer = setTimeout(finish, Math.max(waitMs, 0), false);
      const waiter = { epoch, end: () => finish(true) };
      this.waiters.set(sandboxId, waiters.add(waiter));
      if (!this.isAsking) void detached(() => this.ask());
    });
  }

  /** This gateway has seen it under this epoch, which spares its earlier epochs' polls the wait. */
  notice(sandboxId: string, epoch = Infinity): void {
    for (const waiter of this.waiters.get(sandboxId) ?? []) if (waiter.epoch < epoch) waiter.end();
  }

  private async ask(): Promise<void> {
    this.isAsking = true;
    while (this.waiters.size > 0) {
      await sleep(ASK_EVERY_MS, undefined, { ref: false });
      const leases = [...this.waiters].flatMap(([sandboxId, [first]]) =>
        first ? { sandboxId, epoch: first.epoch } : [],
      );
      while (leases.length > 0) {
        // If the scheduler cannot say, they wait on.
        const asked = this.bus.call(schedulerCalls.woken, leases.splice(0, BATCH));
        for (const id of await asked.catch(() => [])) this.notice(id);
      }
    }
    this.isAsking = false;
  }
}
