import type { Bus } from '@offshoot/bus';
import { HEARTBEAT_INTERVAL_MS, schedulerCalls, type Heartbeat } from '@offshoot/contracts';
import { repeat, untilAvailable, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';

/** Tells the scheduler that this node lives, and which guests stopped without being asked to. */
export class Reporter {
  private readonly changed = new Set<string>();
  private readonly tasks: Repeating[] = [];

  constructor(
    private readonly bus: Bus,
    private readonly log: Logger,
  ) {}

  /** Returns once the scheduler knows this node, however long that takes. */
  async start(describe: () => Heartbeat): Promise<void> {
    const beat = async () => void (await this.bus.call(schedulerCalls.heartbeat, describe()));
    await untilAvailable(Infinity, beat);
    this.tasks.push(
      repeat('the heartbeat', HEARTBEAT_INTERVAL_MS, this.log, beat),
      repeat('reporting changes', HEARTBEAT_INTERVAL_MS, this.log, () => this.deliver()),
    );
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
