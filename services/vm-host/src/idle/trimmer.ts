import { TRIM_PROTOCOL } from '../machine/agent-protocols';
import type { Machine } from '../machine/machine';
import { cpuMsOf, memoryOf } from '../process-usage';

/** No request has come for this long, */
const QUIET_MS = 10_000;
/** and its VMM has had less than this share of a processor since the last look. */
const QUIET_CPU_SHARE = 0.05;
/** A guest is asked only once it has grown by this much. */
const GROWTH_BYTES = 32 * 2 ** 20;
/** A smaller cache is mostly the template's, which all its guests share. */
const LEAST_CACHE_BYTES = 48 * 2 ** 20;

interface Notes {
  atMs: number;
  cpuMs: number;
  /** The least that it has taken since it was last asked. */
  lowBytes: number;
}

/** Has quiet guests drop their file cache, which the host holds once for them all. */
export class Trimmer {
  private readonly notes = new WeakMap<Machine, Notes>();

  /** Waits for no guest. */
  async round(machines: Machine[]): Promise<void> {
    for (const machine of machines) {
      // Its guest may have ended meanwhile.
      if (machine.agentProtocol >= TRIM_PROTOCOL) await this.look(machine).catch(() => undefined);
    }
  }

  private async look(machine: Machine): Promise<void> {
    const { attendance, vm, guest } = machine;
    const [cpuMs, { privateBytes: bytes }] = await Promise.all([cpuMsOf(vm.pid), memoryOf(vm.pid)]);
    const before = this.notes.get(machine);
    const now = {
      atMs: performance.now(),
      cpuMs,
      lowBytes: Math.min(before?.lowBytes ?? 0, bytes),
    };
    this.notes.set(machine, now);
    if (!before || bytes - now.lowBytes < GROWTH_BYTES) return;
    if (attendance.isInUse || now.atMs - attendance.lastMs < QUIET_MS) return;
    if (cpuMs - before.cpuMs > QUIET_CPU_SHARE * (now.atMs - before.atMs)) return;
    now.lowBytes = bytes;
    // A guest that hangs is found by its ping.
    guest.call('trim', { leastBytes: LEAST_CACHE_BYTES }).catch(() => undefined);
  }
}
