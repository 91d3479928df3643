import type { Lease } from '@offshoot/contracts';
import { counter, type Logger } from '@offshoot/telemetry';
import type { Attendance } from './attendance';
import { wasBusy, type Reading } from './probe';

/** When memory is short, this much idleness is enough for any sandbox. */
const PRESSED_IDLE_MS = 1000;
/** A sandbox that has no policy is watched only while memory is short. */
const LONGEST_PROBE_MS = 5000;
const PROBES_AT_ONCE = 32;
const PARKS_AT_ONCE = 4;
/** After a failure, such as a full disk. */
const RETRY_MS = 10_000;

const parks = counter('offshoot.node.parks', 'Idle sandboxes that were offered for parking');

export interface Watched extends Lease {
  attendance: Attendance;
  idleMs: number | null;
  probe(): Promise<Reading>;
}

interface Parts {
  /** Each guest keeps its `attendance` for as long as it runs. */
  guests(): Watched[];
  isMemoryShort(): boolean;
  park(lease: Lease, cause: string): Promise<unknown>;
  log: Logger;
}

interface Notes {
  reading?: Reading;
  /** It is known to have been idle from then until `reading`. */
  idleSinceMs: number;
  notBeforeMs: number;
}

/** Finds the guests that nobody uses and that do nothing, and has them parked. */
export class IdleWatch {
  private readonly notes = new WeakMap<Attendance, Notes>();
  private readonly probing = new Set<Attendance>();
  private readonly parking = new Set<Attendance>();

  constructor(private readonly parts: Parts) {}

  /** Starts what is due, and waits for none of it: a hung guest holds up no other. */
  round(): void {
    const isShort = this.parts.isMemoryShort();
    const nowMs = performance.now();
    const guests = this.parts.guests().map((guest) => ({ guest, notes: this.notesOf(guest) }));
    for (const { guest, notes } of guests.sort(
      (a, b) => a.notes.notBeforeMs - b.notes.notBeforeMs,
    )) {
      const { attendance, idleMs } = guest;
      const neededMs = isShort ? PRESSED_IDLE_MS : idleMs;
      if (neededMs === null || attendance.isInUse) continue;
      if (this.probing.has(attendance) || this.parking.has(attendance)) continue;
      const periodMs = Math.min(neededMs / 4, LONGEST_PROBE_MS);
      const dueMs = Math.max(attendance.lastMs, notes.reading?.atMs ?? 0) + periodMs;
      if (nowMs < Math.max(dueMs, notes.notBeforeMs)) continue;
      if (this.probing.size >= PROBES_AT_ONCE) return;
      void this.look(guest, notes, neededMs);
    }
  }

  private notesOf({ attendance }: Watched): Notes {
    const notes = this.notes.get(attendance) ?? { idleSinceMs: 0, notBeforeMs: 0 };
    this.notes.set(attendance, notes);
    return notes;
  }

  private async look(guest: Watched, notes: Notes, neededMs: number): Promise<void> {
    const { attendance } = guest;
    const before = notes.reading;
    this.probing.add(attendance);
    // A guest that does not answer is not idle.
    const now = await guest.probe().catch(() => undefined);
    this.probing.delete(attendance);
    Object.assign(notes, { reading: now, notBeforeMs: performance.now() });
    if (!now) return;
    const followed = attendance.polls.flatMap(({ commandId }) => commandId ?? []);
    const wasUsed = !before || attendance.isInUse || attendance.lastMs > before.atMs;
    if (wasUsed || wasBusy(before, now, followed)) notes.idleSinceMs = now.atMs;
    else if (now.atMs - notes.idleSinceMs >= neededMs) await this.park(guest, notes);
  }

  private async park(guest: Watched, notes: Notes): Promise<void> {
    const { sandboxId, epoch, attendance, idleMs } = guest;
    const isByPolicy = idleMs !== null && performance.now() - notes.idleSinceMs >= idleMs;
    // Those parked before it may have made room.
    if (this.parking.size >= PARKS_AT_ONCE || !(isByPolicy || this.parts.isMemoryShort())) return;
    const cause = isByPolicy ? 'it was idle' : 'it was idle, and its node was short of memory';
    parks.add(1, { reason: isByPolicy ? 'policy' : 'memory' });
    this.parking.add(attendance);
    attendance.isOffered = true;
    try {
      await this.parts.park({ sandboxId, epoch }, cause);
    } catch (err) {
      this.parts.log.warn({ err, sandboxId }, 'an idle sandbox could not be parked');
      notes.notBeforeMs = performance.now() + RETRY_MS;
    } finally {
      attendance.isOffered = false;
      this.parking.delete(attendance);
    }
  }
}
