/** Lets those who want the same thing at once share one attempt. Nothing is kept once that has ended. */
export class InFlight<T> {
  private readonly attempts = new Map<string, Promise<T>>();

  get size(): number {
    return this.attempts.size;
  }

  share(key: string, attempt: () => Promise<T>): Promise<T> {
    const shared = this.attempts.get(key) ?? attempt().finally(() => this.attempts.delete(key));
    this.attempts.set(key, shared);
    return shared;
  }
}
