import type { KeyedQueue } from '@offshoot/service';
import { untilAborted } from '@offshoot/service';

/**
 * One build's place among those that want the same step. A build gives up a step only once it has
 * queued for its next, so a twin stays behind it all the way, finds every step cached, and boots
 * nothing. No build holds a step while it waits for another, so none can deadlock.
 */
export class Turn {
  private release: () => void = () => undefined;

  constructor(
    private readonly queue: KeyedQueue,
    private readonly signal: AbortSignal,
  ) {}

  async take(key: string): Promise<void> {
    const releasePrevious = this.release;
    const released = new Promise<void>((resolve) => (this.release = resolve));
    const granted = new Promise<void>((grant) => {
      void this.queue.run(key, () => {
        grant();
        return released;
      });
    });
    releasePrevious();
    await untilAborted(granted, this.signal);
  }

  leave(): void {
    this.release();
  }
}
