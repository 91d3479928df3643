import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import { HEARTBEAT_INTERVAL_MS, schedulerCalls, type Heartbeat } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { uptimeMs } from '@offshoot/vmm';
import type { NodeLease } from './lease/node-lease';

/** Until the scheduler first answers, it is probably just starting too. */
const FIRST_RETRY_MS = 100;
const MAX_UNANSWERED = 30;

/** Tells the scheduler that this node lives, and which guests stopped without being asked to. */
export class Reporter {
  private readonly changed = new Set<string>();
  private readonly tasks: Repeating[] = [];
  private unanswered = 0;

  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly nodeLease: Pick<NodeLease, 'renewed'>,
    private readonly log: Logger,
  ) {}

  /** Returns once the scheduler knows that this node is ready, however long that takes. */
  start(describe: () => Heartbeat): Promise<void> {
    return new Promise((registered) => {
      const beating = repeat('the heartbeat', HEARTBEAT_INTERVAL_MS, this.log, async () => {
        if (this.unanswered >= MAX_UNANSWERED) return;
        const beat = describe();
        const answered = this.send(beat).then(() => {
          clearInterval(hurry);
          if (beat.status.state === 'ready') registered();
        });
        // One that went to a replica which has died must not use up the lease while it waits.
        await Promise.race([answered, sleep(HEARTBEAT_INTERVAL_MS / 2)]);
      });
      const hurry = setInterval(() => beating.soon(), FIRST_RETRY_MS).unref();
      this.tasks.push(
        beating,
        repeat('reporting changes', HEARTBEAT_INTERVAL_MS, this.log, () => this.deliver()),
      );
    });
  }

  /** A change that is never delivered is found when this node next registers. */
  readonly report = (sandboxId: string): void => {
    this.changed.add(sandboxId);
    this.soon();
  };

  soon(): void {
    for (const task of this.tasks) task.soon();
  }

  /** Delivers what is left, and then the last heartbeat. */
  async stop(last: Heartbeat): Promise<void> {
    await Promise.all(this.tasks.map((task) => task.stop()));
    try {
      await this.deliver();
      await this.bus.call(schedulerCalls.heartbeat, last);
    } catch (err) {
      this.log.warn({ err }, 'the scheduler will catch up when this node returns');
    }
  }

  private async send(beat: Heartbeat): Promise<void> {
    const sentMs = uptimeMs();
    this.unanswered++;
    try {
      const { leaseMs } = await this.bus.call(schedulerCalls.heartbeat, beat);
      this.nodeLease.renewed(sentMs + leaseMs);
    } finally {
      this.unanswered--;
    }
  }

  private async deliver(): Promise<void> {
    await Promise.all(
      [...this.changed].map(async (sandboxId) => {
        this.changed.delete(sandboxId);
        await this.bus.call(schedulerCalls.changed, { sandboxId }).catch((error: unknown) => {
          this.changed.add(sandboxId);
          throw error;
        });
      }),
    );
  }
}
