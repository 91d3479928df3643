import type { Bus } from '@offshoot/bus';
import {
  HEARTBEAT_INTERVAL_MS,
  OffshootError,
  randomId,
  schedulerCalls,
  vmHostCalls,
  type Confines,
  type Call,
  type Heartbeat,
  type Lease,
  type MachineStatus,
  type NodeStatus,
  type SnapshotOrigin,
} from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import type { z } from 'zod';
import { fakeManifest } from '../fakes';
import type { FakeCatalogue } from './fake-catalogue';

type Verb = keyof typeof vmHostCalls;
type Capture = 'pause' | 'checkpoint' | 'fork';

export type FakeNodeOptions = Partial<NodeStatus & Pick<Heartbeat, 'warm' | 'reservedMemoryMib'>>;

export const fakeNodeStatus = (id: string): NodeStatus => ({
  id,
  pid: 1,
  state: 'ready',
  vmm: fakeManifest().vmm,
  frontEnd: 'fuse',
  reason: 'a fake',
  sandboxes: 0,
  maxSandboxes: 200,
  memoryTotalMib: 65_536,
  memoryAvailableMib: 60_000,
  load: 0,
  diskAvailableMib: 100_000,
  pendingUploads: 0,
  offline: null,
  guestMemory: null,
  cache: null,
});

/** Stands in for vm-host: it keeps its contract with the scheduler, and runs no guest. */
export class FakeNode {
  /** The epoch of each guest. */
  readonly guests = new Map<string, number>();
  /** Every start that made a guest, with the snapshot that it came from. */
  readonly confines = new Map<string, Confines>();
  readonly starts: (Lease & { snapshotId?: string })[] = [];
  /** Each runs before its call does its work, and may wait or throw. */
  before: Partial<Record<Verb, (request: Partial<Lease>) => unknown>> = {};
  /** While false, `awaitUpload` fails. */
  uploads = true;
  /** While false, it skips its heartbeats. */
  beats = true;
  private readonly incarnation = randomId();
  private readonly endings = new Map<string, { epoch: number; status: MachineStatus }>();
  private readonly turns = new KeyedQueue();
  private bus?: Bus;
  private timer?: NodeJS.Timeout;

  constructor(
    readonly id: string,
    private readonly catalogue: FakeCatalogue,
    public options: FakeNodeOptions = {},
  ) {}

  /** Serves on `bus`, and sends a heartbeat now and each second. */
  async join(bus: Bus): Promise<void> {
    this.bus = bus;
    this.serveAll();
    // The scheduler may be away, and the next one makes up for it.
    const beat = () => void (this.beats && this.beat().catch(() => undefined));
    this.timer = setInterval(beat, HEARTBEAT_INTERVAL_MS);
    await this.beat();
  }

  /** Sends no more heartbeats, and closes its bus. Its guests stay, as behind a cut link. */
  async leave(): Promise<void> {
    clearInterval(this.timer);
    if (this.bus?.nats.isClosed() === false) await this.bus.nats.close();
  }

  async beat(): Promise<void> {
    const { warm, reservedMemoryMib, ...given } = this.options;
    const status = { ...fakeNodeStatus(this.id), sandboxes: this.guests.size, ...given };
    const { incarnation } = this;
    const beat = { status, incarnation, url: 'http://127.0.0.1:1', warm, reservedMemoryMib };
    await this.link.call(schedulerCalls.heartbeat, beat);
  }

  /** Asks which guests may go on, as after a lapse, and ends the others. */
  async confirm(): Promise<string[]> {
    const leases = this.leases();
    const { kept } = await this.link.call(schedulerCalls.confirm, { nodeId: this.id, leases });
    for (const lease of leases) if (!kept.includes(lease.sandboxId)) this.end(lease, 'fenced');
    return kept;
  }

  /** Ends a guest unasked, and reports that. */
  async crashGuest(sandboxId: string): Promise<void> {
    this.end({ sandboxId, epoch: this.guests.get(sandboxId) ?? 0 }, 'its VMM crashed');
    await this.link.call(schedulerCalls.changed, { sandboxId });
  }

  private get link(): Bus {
    if (!this.bus) throw new Error(`${this.id} has not joined`);
    return this.bus;
  }

  private leases(): Lease[] {
    return [...this.guests].map(([sandboxId, epoch]) => ({ sandboxId, epoch }));
  }

  private runs({ sandboxId, epoch }: Lease): boolean {
    return this.guests.get(sandboxId) === epoch;
  }

  /** Ends this epoch and any earlier one for good. */
  private end({ sandboxId, epoch }: Lease, how: MachineStatus | string): MachineStatus {
    const status =
      typeof how === 'string' ? ({ state: 'gone', cause: how, at: null } as const) : how;
    const earlier = this.endings.get(sandboxId);
    if ((this.guests.get(sandboxId) ?? 0) <= epoch) this.guests.delete(sandboxId);
    if (epoch > (earlier?.epoch ?? -1)) this.endings.set(sandboxId, { epoch, status });
    return earlier?.epoch === epoch ? earlier.status : status;
  }

  private capture(
    source: Lease & { pausedAs?: string | null },
    id: string,
    kind: Capture | { name: string },
  ) {
    const { sandboxId, epoch, pausedAs } = source;
    if (!pausedAs && !this.runs(source)) throw new OffshootError('wrong_state', 'it does not run');
    const of = { project: 'default', sandboxId, epoch };
    const origin: SnapshotOrigin =
      typeof kind === 'string' ? { kind, ...of } : { kind: 'named', ...kind, ...of };
    const createdAt = new Date().toISOString();
    const vmm = this.options.vmm ?? fakeManifest().vmm;
    const manifest = fakeManifest({ id, origin, createdAt, vmm, nodeId: this.id });
    this.catalogue.entries.set(id, { manifest, stored: false });
    return { at: createdAt };
  }

  private serveAll(): void {
    const serve = <V extends Verb>(
      verb: V,
      handle: (request: z.output<(typeof vmHostCalls)[V]['request']>) => unknown,
    ) => {
      const run = (given: unknown) => {
        const request = given as Parameters<typeof handle>[0] & Partial<Lease>;
        return this.turns.run(request.sandboxId ?? randomId(), async () => {
          await this.before[verb]?.(request);
          return handle(request) ?? {};
        });
      };
      this.link.serve(vmHostCalls[verb] as Call, run, this.id);
    };
    const status = (lease: Lease) =>
      this.runs(lease) ? { state: 'running' } : this.end(lease, 'it never ran here');

    serve('start', ({ sandboxId, epoch, from }) => {
      const last = this.endings.get(sandboxId)?.epoch ?? -1;
      if (epoch <= last) throw new OffshootError('wrong_state', `epoch ${epoch} is stale`);
      const snapshotId = 'snapshotId' in from ? from.snapshotId : undefined;
      if (snapshotId) this.catalogue.get(snapshotId);
      this.guests.set(sandboxId, epoch);
      this.starts.push({ sandboxId, epoch, snapshotId });
    });
    serve('pause', (lease) => {
      if (!this.runs(lease)) return status(lease);
      const snapshotId = randomId();
      return this.end(lease, {
        state: 'paused',
        snapshotId,
        ...this.capture(lease, snapshotId, 'pause'),
      });
    });
    serve('checkpoint', (request) => this.capture(request, request.snapshotId, 'checkpoint'));
    serve('forkPoint', (request) => void this.capture(request, request.snapshotId, 'fork'));
    serve(
      'snapshot',
      ({ name, ...request }) => void this.capture(request, request.snapshotId, { name }),
    );
    serve('awaitUpload', ({ snapshotId }) => {
      if (!this.uploads) throw new OffshootError('unavailable', 'the upload goes on');
      const entries = snapshotId
        ? [this.catalogue.get(snapshotId)]
        : this.catalogue.entries.values();
      for (const entry of entries) entry.stored ||= entry.manifest.nodeId === this.id;
    });
    serve('confine', ({ sandboxId, confines }) => void this.confines.set(sandboxId, confines));
    serve('drop', ({ snapshotId }) => void this.catalogue.entries.delete(snapshotId));
    serve('destroy', (lease) => void this.end(lease, 'it was deleted'));
    serve('status', status);
    serve('leases', () => this.leases());
    serve('locate', () => ({ url: 'http://127.0.0.1:1' }));
  }
}
