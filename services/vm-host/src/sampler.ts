import { readFile } from 'node:fs/promises';
import type { Bus } from '@offshoot/bus';
import { schedulerCalls, type Sample } from '@offshoot/contracts';
import { untilAborted } from '@offshoot/service';
import pLimit from 'p-limit';
import { VOLUMES_PROTOCOL, type Host, type Machine } from './machine/machine';
import type { Roster } from './roster';

const AT_ONCE = 8;
const BATCH = 1000;
const GUEST_WAIT_MS = 1000;
/** /proc counts processor time in hundredths of a second. */
const TICK_MS = 10;
const SILENT = { memoryUsedBytes: null, memoryCachedBytes: null, diskUsedBytes: null };

type Totals = Awaited<ReturnType<typeof totalsOf>>;
type Exports = Map<string, { readBytes: number; writtenBytes: number }>;

/** The processor time that a process has had. */
export async function cpuMsOf(pid: number): Promise<number> {
  const stat = await readFile(`/proc/${pid}/stat`, 'utf8');
  const [user = 0, system = 0] = stat
    .slice(stat.lastIndexOf(')'))
    .split(' ')
    .slice(12, 14)
    .map(Number);
  return (user + system) * TICK_MS;
}

async function totalsOf({ vm, disks, confinement }: Machine, exports: Exports) {
  const [cpuMs, status, traffic] = await Promise.all([
    cpuMsOf(vm.pid),
    readFile(`/proc/${vm.pid}/status`, 'utf8'),
    confinement.slot?.traffic(),
  ]);
  const sum = (field: 'readBytes' | 'writtenBytes') =>
    disks.reduce((bytes, { served }) => bytes + (exports.get(served.id)?.[field] ?? 0), 0);
  return {
    ...{ atMs: performance.now(), cpuMs },
    ...{ diskReadBytes: sum('readBytes'), diskWrittenBytes: sum('writtenBytes') },
    ...{
      networkReceivedBytes: traffic?.receivedBytes ?? 0,
      networkSentBytes: traffic?.sentBytes ?? 0,
    },
    hostMemoryBytes: 1024 * Number(/^RssAnon:\s*(\d+)/m.exec(status)?.[1] ?? 0),
  };
}

/** Measures each sandbox's guest, and hands the figures to the scheduler, so that they outlast it. */
export class Sampler {
  private readonly last = new WeakMap<Machine, Totals>();

  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly host: Pick<Host, 'blockd' | 'timeoutScale'>,
    private readonly roster: Roster,
  ) {}

  async round(): Promise<void> {
    const tenants = this.roster.all();
    if (tenants.length === 0) return;
    const exports = new Map(
      (await this.host.blockd.stats()).exports.map((each) => [each.id, each]),
    );
    const taken = await pLimit(AT_ONCE).map(tenants, async ({ sandboxId, machine }) => {
      // Its guest may have ended meanwhile.
      const sample = await this.take(machine, exports).catch(() => undefined);
      return sample ? [{ sandboxId, sample }] : [];
    });
    for (const samples = taken.flat(); samples.length > 0;) {
      await this.bus.call(schedulerCalls.samples, samples.splice(0, BATCH));
    }
  }

  private async take(machine: Machine, exports: Exports): Promise<Sample | undefined> {
    const [before, now] = [this.last.get(machine), await totalsOf(machine, exports)];
    this.last.set(machine, now);
    // An adopted guest's totals count from a time that this process does not know.
    if (!before && machine.isAdopted) return undefined;
    const since = (field: keyof Totals) => Math.max(0, now[field] - (before?.[field] ?? 0));
    const intervalMs = Math.ceil(now.atMs - (before?.atMs ?? machine.startedMs));
    return {
      ...{ at: new Date().toISOString(), intervalMs, hostMemoryBytes: now.hostMemoryBytes },
      cpuPercent: Math.round((1000 * since('cpuMs')) / intervalMs) / 10,
      ...{ diskReadBytes: since('diskReadBytes'), diskWrittenBytes: since('diskWrittenBytes') },
      networkReceivedBytes: since('networkReceivedBytes'),
      networkSentBytes: since('networkSentBytes'),
      ...(await this.askGuest(machine)),
    };
  }

  private async askGuest({ guest, agentProtocol }: Machine) {
    if (agentProtocol < VOLUMES_PROTOCOL) return SILENT;
    const deadlineMs = GUEST_WAIT_MS * this.host.timeoutScale;
    // The client's own deadline stands still while the guest is captured or frozen.
    const asked = guest.call('usage', {}, { deadlineMs });
    const usage = await untilAborted(asked, AbortSignal.timeout(deadlineMs)).catch(() => SILENT);
    const { memoryUsedBytes, memoryCachedBytes, diskUsedBytes } = usage;
    return { memoryUsedBytes, memoryCachedBytes, diskUsedBytes };
  }
}
