import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  schedulerCalls,
  snapshotStoreCalls,
  vmHostCalls,
  type Bootable,
  type Template,
} from '@offshoot/contracts';
import { delay, untilAborted } from '@offshoot/service';
import type { z } from 'zod';
import type { Progress } from '../progress';

/** Longer than a stack's nodes may take to stop, during which a job must wait and not fail. */
const OUTAGE_MS = 20 * 60_000;
/** For a node that is listed as ready, but is full or does not answer. */
const NODE_PATIENCE_MS = 30_000;
const FIRST_RETRY_MS = 100;
const MAX_RETRY_MS = 2000;

export type Entry = z.input<typeof snapshotStoreCalls.register.request>;

const isPassing = (error: unknown) => hasCode(error, 'unavailable', 'no_capacity');

/** What jobs ask of the other services. A job outlasts their restarts, so these calls wait. */
export class Cluster {
  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly timeoutScale: number,
  ) {}

  /** This one does not wait: its caller has no job yet. */
  async checkNames(project: string, names: string[]): Promise<void> {
    await this.bus.call(snapshotStoreCalls.checkNames, { project, names });
  }

  find(project: string, template: string, progress: Progress) {
    return this.patiently(progress, () =>
      this.bus.call(snapshotStoreCalls.find, { project, template }),
    );
  }

  findImage(project: string, template: string, progress: Progress) {
    return this.patiently(progress, () =>
      this.bus.call(snapshotStoreCalls.findImage, { project, template }),
    );
  }

  /** A call that has been sent is seen through, so that a cancelled job has made nothing. */
  register(entry: Entry, progress: Progress, confirm: () => Promise<void>): Promise<Template> {
    return this.patiently(progress, async () => {
      await confirm();
      return this.bus.call(snapshotStoreCalls.register, entry);
    });
  }

  async pickNode(progress: Progress): Promise<string> {
    const pick = () => untilAborted(this.bus.call(schedulerCalls.pickNode, {}), progress.signal);
    return (await this.patiently(progress, pick)).nodeId;
  }

  /** Sees that the image has a boot snapshot. False if it had one. */
  async boot(bootable: Bootable & { project: string }, progress: Progress): Promise<boolean> {
    const { signal } = progress;
    let patienceMs = NODE_PATIENCE_MS * this.timeoutScale;
    for (;;) {
      const nodeId = await this.pickNode(progress);
      const startedMs = performance.now();
      try {
        const call = this.bus.call(vmHostCalls.prepare, bootable, nodeId);
        const { booted, output } = await untilAborted(call, signal);
        progress.output(output);
        return booted;
      } catch (error) {
        if (!isPassing(error) || patienceMs <= 0) throw error;
        await delay(MAX_RETRY_MS, signal);
        patienceMs -= performance.now() - startedMs;
      }
    }
  }

  private async patiently<T>(progress: Progress, call: () => Promise<T>): Promise<T> {
    const deadline = performance.now() + OUTAGE_MS;
    let hasSaid = false;
    for (let delayMs = FIRST_RETRY_MS; ; delayMs = Math.min(2 * delayMs, MAX_RETRY_MS)) {
      progress.signal.throwIfAborted();
      try {
        return await call();
      } catch (error) {
        if (!isPassing(error) || performance.now() > deadline) throw error;
        if (delayMs === MAX_RETRY_MS && !hasSaid) {
          progress.log(`waiting, since ${error.message}`);
          hasSaid = true;
        }
        await delay(delayMs, progress.signal);
      }
    }
  }
}
