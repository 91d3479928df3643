import type { ExportStats } from '@offshoot/block-client';
import type { Bus } from '@offshoot/bus';
import { schedulerCalls, type NodeStatus, type Sample } from '@offshoot/contracts';
import { untilAborted } from '@offshoot/service';
import pLimit from 'p-limit';
import { VOLUMES_PROTOCOL } from './machine/agent-protocols';
import type { Host } from './machine/host';
import type { Machine } from './machine/machine';
import { cpuMsOf, memoryOf } from './process-usage';
import type { Roster } from './roster';

const AT_ONCE = 8;
const BATCH = 1000;
const GUEST_WAIT_MS = 1000;
const SILENT = { memoryUsedBytes: null, memoryCachedBytes: null, diskUsedBytes: null };

type Totals = Awaited<ReturnType<typeof totalsOf>>;
type Exports = Map<string, ExportStats>;

const byId = (exports: ExportStats[]): Exports => new Map(exports.map((each) => [each.id, each]));

async function totalsOf({ vm, disks, confinement }: Machine, exports: Exports) {
  const [cpuMs, memory, traffic] = await Promise.all([
    cpuMsOf(vm.pid),
    memoryOf(vm.pid),
    confinement.slot?.traffic(),
  ]);
  const sum = (field: 'readBytes' | 'writtenBytes') =>
    disks.reduce((bytes, { served }) => bytes + (exports.get(served.id)?.[field] ?? 0), 0);
  return {
    atMs: performance.now(),
    cpuMs,
    diskReadBytes: sum('readBytes'),
    diskWrittenBytes: sum('writtenBytes'),

    networkReceivedBytes: traffic?.receivedBytes ?? 0,
    networkSentBytes: traffic?.sentBytes ?? 0,
    ...memory,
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

  /** What a guest has used so far is not its sandbox's. */
  async exempt(machine: Machine): Promise<void> {
    const { exports } = await this.host.blockd.stats(machine.exportIds.disk);
    this.last.set(machine, await totalsOf(machine, byId(exports)));
  }

  /** As of each sandbox's last sample. */
  guestMemory(): NodeStatus['guestMemory'] {
    const machines = this.roster.all().map(({ machine }) => machine);
    const sum = (read: (machine: Machine) => number) =>
      machines.reduce((total, it) => total + read(it), 0);
    const mibOf = (field: keyof Totals) =>
      Math.round(sum((it) => this.last.get(it)?.[field] ?? 0) / 2 ** 20);
    const promisedMib = sum(({ spec }) => spec.shape.memoryMib);
    return { promisedMib, privateMib: mibOf('privateBytes'), sharedMib: mibOf('sharedBytes') };
  }

  async round(): Promise<void> {
    const tenants = this.roster.all();
    if (tenants.length === 0) return;
    const exports = byId((await this.host.blockd.stats()).exports);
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
    const intervalMs = Math.ceil(now.atMs - Math.max(before?.atMs ?? 0, machine.startedMs));
    return {
      at: new Date().toISOString(),
      intervalMs,
      hostMemoryBytes: now.privateBytes,
      cpuPercent: Math.round((1000 * since('cpuMs')) / intervalMs) / 10,
      diskReadBytes: since('diskReadBytes'),
      diskWrittenBytes: since('diskWrittenBytes'),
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
