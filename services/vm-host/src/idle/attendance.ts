/** A request that waits for news, such as a command's output. */
export interface Poll {
  /** The same for each poll that asks for the same thing, from the same place on. */
  key: string;
  commandId?: string;
  waitMs: number;
}

/** Timers are not exact. */
const SLACK_MS = 50;

/** Who is using one guest. */
export class Attendance {
  /** When the last request began or ended. A poll counts only if it had something to give. */
  lastMs = performance.now();
  /** Its node has asked for it to be parked, and no request has come since. */
  isOffered = false;
  private held = 0;
  private readonly waiting = new Set<Poll>();

  get isInUse(): boolean {
    return this.held > 0;
  }

  get polls(): Poll[] {
    return [...this.waiting];
  }

  touch(): void {
    this.lastMs = performance.now();
    this.isOffered = false;
  }

  /** Counts a request or a connection, until the function that it returns is called. */
  begin(poll?: Poll): () => void {
    const beganMs = performance.now();
    if (poll) {
      this.waiting.add(poll);
      return () => {
        this.waiting.delete(poll);
        if (performance.now() - beganMs < poll.waitMs - SLACK_MS) this.touch();
      };
    }
    this.held++;
    this.touch();
    return () => {
      this.held--;
      this.touch();
    };
  }
}
