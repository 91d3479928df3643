/** Callers that wait for something to happen, each for a time of its own. */
export class Waiters {
  private readonly waiting = new Set<() => void>();

  wait(forMs: number): Promise<void> {
    return new Promise((resolve) => {
      const wake = () => {
        clearTimeout(timer);
        this.waiting.delete(wake);
        resolve();
      };
      const timer = setTimeout(wake, forMs);
      this.waiting.add(wake);
    });
  }

  wakeAll(): void {
    for (const wake of this.waiting) wake();
  }
}
