import { EventEmitter, once } from 'node:events';
import { repeat, type Repeating } from '@offshoot/service';
import { detached, type Logger } from '@offshoot/telemetry';
import { uptimeMs, type Warden } from '@offshoot/vmm';
import { lapsed } from '../failures';

const CHECK_MS = 1000;
/** How long work on a frozen guest waits for the lease to return. */
const PATIENCE_MS = 10_000;

export interface Guests {
  /** Stops every VMM. */
  halt(): void;
  /** Kills the guests that the scheduler no longer counts as this node's. */
  confirm(): Promise<void>;
  /** Lets the others go on. */
  thaw(): void;
}

/**
 * This node's right to run guests. Times are `uptimeMs`.
 *
 * The warden is only ever given a time until which every guest here may run. So after a lapse it
 * hears nothing before the scheduler has confirmed them, and a later process may trust its time.
 */
export class NodeLease {
  private guests: Guests | undefined;
  /** When the guests must stop. Null while they are stopped. */
  private heldUntilMs: number | null = null;
  /** Until when the scheduler has promised to wait. */
  private promisedUntilMs: number;
  /** Rises whenever the scheduler may have given a sandbox to another node. */
  private term = 0;
  private confirmedTerm = -1;
  private timer: NodeJS.Timeout | undefined;
  private guarding: Repeating | undefined;
  private confirming: Repeating | undefined;
  private readonly changes = new EventEmitter().setMaxListeners(0);

  constructor(
    private readonly warden: Pick<Warden, 'untilMs' | 'renew'>,
    private readonly log: Logger,
    private readonly timeoutScale: number,
    private readonly clock = uptimeMs,
  ) {
    this.promisedUntilMs = warden.untilMs;
  }

  /** Goes on with the lease of an earlier process, if that has not run out. */
  enforce(guests: Guests): void {
    this.guests = guests;
    if (this.clock() < this.warden.untilMs) this.hold();
    else guests.halt();
    this.guarding = repeat('renewing the warden', CHECK_MS, this.log, () => this.guard());
    this.confirming = repeat('confirming guests', CHECK_MS, this.log, () => this.confirm(guests));
  }

  /** A heartbeat has been answered. `untilMs` counts from when it was sent. */
  renewed(untilMs: number): void {
    this.holds();
    const nowMs = this.clock();
    if (nowMs >= this.promisedUntilMs) this.term++;
    this.promisedUntilMs = Math.max(this.promisedUntilMs, untilMs);
    this.guarding?.soon();
    this.confirming?.soon();
  }

  /** Looks at the clock, since after a stop of this process a request may come before the timer. */
  holds(): boolean {
    if (this.heldUntilMs === null) return false;
    if (this.clock() < this.heldUntilMs) return true;
    this.log.warn("the node's lease has lapsed, so its guests are frozen");
    this.heldUntilMs = null;
    this.term++;
    this.guests?.halt();
    this.changes.emit('lapsed');
    return false;
  }

  /** Throws unless the lease is held. What it returns throws if it has lapsed since. */
  pledge(): () => void {
    const { term } = this;
    const check = () => {
      if (!this.holds() || this.term !== term) throw lapsed();
    };
    check();
    return check;
  }

  /** Waits a while for a lease that has lapsed, and then throws. */
  async whenHeld(): Promise<void> {
    if (this.holds()) return;
    const signal = AbortSignal.timeout(Math.ceil(PATIENCE_MS * this.timeoutScale));
    await once(this.changes, 'held', { signal }).catch(() => Promise.reject(lapsed()));
  }

  /** Resolves if the lease lapses and does not return soon. */
  async forsaken(): Promise<void> {
    try {
      for (;;) {
        await this.whenHeld();
        await once(this.changes, 'lapsed');
      }
    } catch {
      // That is what the caller waits for.
    }
  }

  async stop(): Promise<void> {
    // A confirmation may wait for the scheduler, and nothing depends on its end.
    void this.confirming?.stop();
    await this.guarding?.stop();
    clearTimeout(this.timer);
  }

  private async confirm(guests: Guests): Promise<void> {
    const { term } = this;
    if (this.confirmedTerm === term || this.clock() >= this.promisedUntilMs) return;
    await guests.confirm();
    this.confirmedTerm = term;
    this.guarding?.soon();
  }

  /** Also replaces a warden that has died. */
  private async guard(): Promise<void> {
    const mayRun = this.holds() || this.confirmedTerm === this.term;
    const { term } = this;
    await this.warden.renew(mayRun ? this.promisedUntilMs : null);
    // If the old time passed before the warden had the new one, it may have stopped the VMMs.
    this.holds();
    if (mayRun && this.term === term && this.clock() < this.warden.untilMs) this.hold();
  }

  private hold(): void {
    const wasHeld = this.heldUntilMs !== null;
    this.heldUntilMs = this.warden.untilMs;
    this.watchClock();
    if (wasHeld) return;
    this.log.info('the node holds its lease');
    this.guests?.thaw();
    this.changes.emit('held');
  }

  private watchClock(): void {
    clearTimeout(this.timer);
    if (this.heldUntilMs === null) return;
    const check = () => this.holds() && this.watchClock();
    const leftMs = this.heldUntilMs - this.clock();
    this.timer = detached(() => setTimeout(check, leftMs).unref());
  }
}
