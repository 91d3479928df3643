/** Uses this close to the first are one use: a scan reads each chunk in several pieces. */
const SAME_USE_MS = 2000;
const MOST_PROTECTED = 0.8;

/** Keys in order of arrival. */
class Line<Value> extends Map<string, Value> {
  /** A new iterator would step over every deleted entry at the front, each time. */
  private front = this.keys();

  shift(): string | undefined {
    let next = this.front.next();
    if (next.done) next = (this.front = this.keys()).next();
    if (!next.done) this.delete(next.value);
    return next.value;
  }
}

/**
 * A segmented LRU. A key is on probation until its second use, and those on probation go first,
 * so one pass over a large blob displaces little that is used again and again.
 */
export class Recency {
  /** With the time of the first use, if there was one. */
  private readonly probation = new Line<number | undefined>();
  private readonly protectedKeys = new Line<true>();

  add(key: string): void {
    this.delete(key);
    this.probation.set(key, undefined);
  }

  use(key: string, nowMs: number): void {
    const firstMs = this.probation.get(key) ?? nowMs;
    if (this.probation.delete(key)) {
      if (nowMs - firstMs < SAME_USE_MS) this.probation.set(key, firstMs);
      else this.protectedKeys.set(key, true);
    } else if (this.protectedKeys.delete(key)) this.protectedKeys.set(key, true);
  }

  delete(key: string): void {
    this.probation.delete(key);
    this.protectedKeys.delete(key);
  }

  /** Removes and returns the key that is least worth keeping. */
  takeColdest(): string | undefined {
    const most = MOST_PROTECTED * (this.probation.size + this.protectedKeys.size);
    // What was popular once must not keep out what is new.
    const line = this.protectedKeys.size > most ? this.protectedKeys : this.probation;
    return line.shift();
  }
}
