import type { Entry, RunEntry, StorageEntry } from './entries';
import { knownUntilMs, type Horizon } from './horizon';
import type { Span } from './tariff';

/** A stretch of time that is paid for: a run, or a level of storage. */
export type Charge = Span & { project: string } & ({ run: RunEntry } | { bytes: number });

interface OpenRun {
  project: string;
  run: RunEntry;
  /** A sandbox runs in one place at a time, so this run was over when a later one began. */
  succeededMs: number;
}

function runCharge(project: string, run: RunEntry, endMs: number): Charge {
  const fromMs = Date.parse(run.run.startedAt);
  // Clocks differ, and no run ends before it began.
  return { project, run, fromMs, toMs: Math.max(fromMs, endMs) };
}

/** Turns entries into charges. It passes on an ended run at once, and keeps only what may still grow. */
export class Charges {
  /** By sandbox, and then by the run's number. */
  private readonly open = new Map<string, Map<number, OpenRun>>();
  private readonly levels = new Map<string, StorageEntry[]>();

  constructor(private readonly onEnded: (charge: Charge) => void) {}

  take(entry: Entry): void {
    const { project } = entry;
    if ('storage' in entry) {
      const levels = this.levels.get(project) ?? [];
      this.levels.set(project, levels);
      return void levels.push(entry.storage);
    }
    const { run } = entry;
    const { number, startedAt, endedAt } = run.run;
    const runs = this.open.get(run.sandboxId) ?? new Map<number, OpenRun>();
    for (const [earlier, open] of runs) {
      if (earlier < number) open.succeededMs = Math.min(open.succeededMs, Date.parse(startedAt));
    }
    if (endedAt === null) runs.set(number, { project, run, succeededMs: Infinity });
    else runs.delete(number);
    if (runs.size > 0) this.open.set(run.sandboxId, runs);
    else this.open.delete(run.sandboxId);
    if (endedAt !== null) this.onEnded(runCharge(project, run, Date.parse(endedAt)));
  }

  /** The runs that go on, and all storage. */
  *rest(horizon: Horizon): Generator<Charge> {
    for (const runs of this.open.values()) {
      for (const { project, run, succeededMs } of runs.values()) {
        yield runCharge(project, run, Math.min(succeededMs, knownUntilMs(horizon, run)));
      }
    }
    for (const [project, levels] of this.levels) {
      levels.sort((a, b) => a.atMs - b.atMs);
      for (const [at, { atMs: fromMs, bytes }] of levels.entries()) {
        const toMs = levels[at + 1]?.atMs ?? horizon.nowMs;
        if (bytes > 0 && toMs > fromMs) yield { project, bytes, fromMs, toMs };
      }
    }
  }
}
