import type { BlockExport } from '@offshoot/block-client';
import {
  layersOf,
  OffshootError,
  type CommandDefaults,
  type LayerRef,
  type MountedVolume,
  type Shape,
  type VmmIdentity,
} from '@offshoot/contracts';
import { greet, GuestClient, type Params } from '@offshoot/guest-client';
import type { Vm } from '@offshoot/vmm';
import { isBlockdAway, lapsed } from '../failures';
import { Attendance } from '../idle/attendance';
import { Disk } from '../storage/disk';
import { LayerStack } from '../storage/layer-stack';
import { blockdFault } from './blockd-fault';
import { Confinement, type Terms } from './confinement';
import { DiskErrors } from './disk-errors';
import type { Host } from './host';
import { newIdentity } from './identity';
import { Mounts } from './mounts';
import { Undo } from './undo';

export interface MachineSpec {
  shape: Shape;
  diskBytes: number;
  disk: LayerRef[];
  memory: LayerRef[];
  volumes?: MountedVolume[];
  defaults: CommandDefaults;
  kernel: string;
  /** The snapshot that it is restored from. Null means that it boots. */
  parentId: string | null;
  bootKey?: string;
  /** More guests are likely to come from the same memory. */
  fromTemplate: boolean;
}

type Parts = { undo: Undo } & Pick<
  Machine,
  'spec' | 'vm' | 'vmm' | 'disk' | 'memory' | 'mapped' | 'mounts' | 'confinement'
>;

/** One guest, and all that it holds on this node. */
export class Machine {
  spec: MachineSpec;
  readonly vm: Vm;
  /** An adopted guest's may be older than the node's. */
  readonly vmm: VmmIdentity;
  readonly guest: GuestClient;
  readonly disk: Disk;
  /** Guest memory as of the last committed capture. */
  readonly memory: LayerStack;
  /** The export of `spec.memory`, which the VMM maps. */
  readonly mapped: BlockExport;
  readonly mounts: Mounts;
  readonly confinement: Confinement;
  readonly exportIds: { disk: string; memory: string; volumes: string[] };
  readonly diskErrors: DiskErrors;
  readonly attendance = new Attendance();
  startedMs = performance.now();
  agentProtocol = 0;
  isAdopted = false;
  /** Tells a later process which memory stack this guest's next capture builds on. */
  note: (memory: LayerRef[]) => Promise<void> = () => Promise.resolve();
  private readonly undo: Undo;
  /** A drowsy guest's VMM runs, but it may have been left in a capture, or with a wrong clock. */
  private state: 'awake' | 'drowsy' | 'halted' = 'awake';
  private endedFor: string | undefined;

  constructor(
    readonly host: Host,
    parts: Parts,
  ) {
    const { vm } = parts;
    ({ spec: this.spec, vm: this.vm, vmm: this.vmm, undo: this.undo } = parts);
    ({ disk: this.disk, memory: this.memory, mapped: this.mapped } = parts);
    ({ mounts: this.mounts, confinement: this.confinement } = parts);
    this.guest = new GuestClient(() => vm.connect(), host.timeoutScale);
    void vm.exited.then(({ cause }) => this.guest.close(cause));
    const volumes = this.mounts.disks.map(({ served }) => served.id);
    this.exportIds = { disk: this.disk.served.id, memory: this.mapped.id, volumes };
    const drives = [this.exportIds.disk, ...volumes];
    this.diskErrors = new DiskErrors(host.blockd, drives, () => this.fetchFault());
  }

  /** The root disk, and then the volumes. */
  get disks(): Disk[] {
    return [this.disk, ...this.mounts.disks];
  }

  /** Makes a sandbox's guest of one that was started for none, and whose programs are frozen. */
  async assign(defaults: CommandDefaults, terms: Terms): Promise<void> {
    const checkLease = this.host.pledge();
    this.spec = { ...this.spec, defaults };
    this.startedMs = performance.now();
    this.attendance.touch();
    await this.confinement.enforceNetwork(terms);
    checkLease();
    await this.hello({ identity: newIdentity(terms.sandboxId, defaults) });
    await this.confinement.enforceLimits(terms);
  }

  /** Stops the VMM where it is. Whatever waits for it or for its guest waits on. */
  halt(): void {
    this.state = 'halted';
    this.vm.halt();
    this.guest.halt();
  }

  /** Lets the VMM run. Requests wait for `wake`, or for the end of a capture that is under way. */
  thaw(): void {
    this.state = 'drowsy';
    this.vm.thaw();
    this.guest.suspend();
    this.guest.thaw();
  }

  /** Makes sure that the guest runs, or throws. Not during a capture. */
  async wake(): Promise<void> {
    if (this.state === 'halted') throw lapsed();
    if (this.state === 'awake') return;
    this.state = 'awake';
    await this.goOn('after its node was away');
  }

  /** Lets the guest go on. One that cannot is ended, so that it is reported lost and not running. */
  async goOn(when: string): Promise<void> {
    try {
      await this.vm.resume();
      await this.hello();
      this.guest.resume();
    } catch (cause) {
      const message = `the guest did not go on ${when}`;
      this.endedFor = message;
      await this.destroy();
      throw new OffshootError('sandbox_lost', message, { cause });
    }
  }

  /** Sets the guest's clock, and its identity if given, and then lets its programs run. */
  async hello(params: Params<'hello'> = {}): Promise<void> {
    const greeting = await greet(this.guest, params, this.host.timeoutScale);
    this.agentProtocol = greeting.protocol;
  }

  compactIfDeep(): void {
    this.memory.compactIfDeep();
    for (const { stack } of this.disks) stack.compactIfDeep();
  }

  /** Why the VMM ended. A damaged layer shows only as a signal, so blockd is asked too. */
  async explainExit(): Promise<string> {
    const { cause } = await this.vm.exited;
    const ofBlockd = await blockdFault(this.host, Object.values(this.exportIds).flat());
    const fault = ofBlockd ?? this.fetchFault()?.message ?? this.endedFor;
    return fault ? `${fault}, and ${cause}` : cause;
  }

  /** Safe to repeat, and never fails: what cannot be freed now is reclaimed at the next start. */
  async destroy(): Promise<void> {
    this.guest.close('the sandbox has stopped');
    await this.undo.run().catch((err: unknown) => {
      // A blockd that has ended took its exports with it.
      if (err instanceof AggregateError && err.errors.every(isBlockdAway)) return;
      this.host.log.error({ err }, 'a guest leaked');
    });
  }

  /** Ends the VMM at once, even in a capture, which then fails. `destroy` must follow. */
  kill(): void {
    // `destroy` meets the same failure, and reports it.
    this.vm.destroy().catch(() => undefined);
  }

  private fetchFault(): OffshootError | undefined {
    return this.host.blobFaults.since(this.startedMs, layersOf(this.spec));
  }
}
