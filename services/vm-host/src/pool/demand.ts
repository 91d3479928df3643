/** A peak is remembered for one to two of these. */
const PERIOD_MS = 150_000;

/** How many of a thing to have ready: the most that were lately wanted before any was replaced, and a spare. */
export class Demand {
  private asked = 0;
  private owed = 0;
  private period = 0;
  private peaks: [now: number, before: number] = [0, 0];

  /** What has been asked for only once may never be asked for again. */
  get wanted(): number {
    this.age();
    return this.asked > 1 ? Math.max(...this.peaks) + 1 : 0;
  }

  note(count: number): void {
    this.age();
    this.asked += count;
    this.owed += count;
    this.peaks[0] = Math.max(this.peaks[0], this.owed);
  }

  repay(count: number): void {
    this.owed = Math.max(0, this.owed - count);
  }

  private age(): void {
    const period = Math.floor(performance.now() / PERIOD_MS);
    if (period === this.period) return;
    this.peaks = [0, period === this.period + 1 ? this.peaks[0] : 0];
    if (this.peaks[1] === 0) this.asked = 0;
    this.period = period;
  }
}
