import type { BlockExport, ListedExport } from '@offshoot/block-client';
import {
  OffshootError,
  type CommandDefaults,
  type LayerRef,
  type Shape,
  type SnapshotManifest,
  type VmmIdentity,
} from '@offshoot/contracts';
import { GuestClient, type Identity } from '@offshoot/guest-client';
import { inSpan } from '@offshoot/telemetry';
import type { Vm } from '@offshoot/vmm';
import { isBlockdAway, lapsed, VmmEnded } from '../failures';
import type { BlobFaults } from '../storage/blob-faults';
import { Disk } from '../storage/disk';
import { LayerStack, type Storage } from '../storage/layer-stack';
import type { MemoryExports } from '../storage/memory-exports';
import { DiskErrors } from './disk-errors';
import { Undo } from './undo';
import type { VmPool } from './vm-pool';

const CORRUPT = 'a layer failed its checksum';

/** What every guest on this node is made from. */
export interface Host extends Storage, Pick<SnapshotManifest, 'nodeId' | 'vmm'> {
  pool: VmPool;
  memoryExports: MemoryExports;
  blobFaults: BlobFaults;
  timeoutScale: number;
  /** Throws unless the node holds its lease. What it returns throws if that has lapsed since. */
  pledge(): () => void;
}

export interface MachineSpec {
  shape: Shape;
  diskBytes: number;
  disk: LayerRef[];
  memory: LayerRef[];
  defaults: CommandDefaults;
  kernel: string;
  /** The snapshot that it is restored from. Null means that it boots. */
  parentId: string | null;
  bootKey?: string;
  /** More guests are likely to come from the same memory. */
  fromTemplate: boolean;
}

/** Boots or restores the guest. */
export type Launch = (vm: Vm, served: { disk: BlockExport; memory: BlockExport }) => Promise<void>;

/** A guest that an earlier process ran. */
export interface Legacy {
  spec: MachineSpec;
  vm: Vm;
  vmm: VmmIdentity;
  disk: ListedExport;
  mapped: BlockExport;
  /** Its committed memory stack, or an earlier one. */
  memory: LayerRef[];
}

interface Parts extends Pick<Machine, 'spec' | 'vm' | 'vmm' | 'disk' | 'memory' | 'mapped'> {
  undo: Undo;
}

/** One guest, and all that it holds on this node. */
export class Machine {
  readonly spec: MachineSpec;
  readonly vm: Vm;
  /** An adopted guest's may be older than the node's. */
  readonly vmm: VmmIdentity;
  readonly guest: GuestClient;
  readonly disk: Disk;
  /** Guest memory as of the last committed capture. */
  readonly memory: LayerStack;
  /** The export of `spec.memory`, which the VMM maps. */
  readonly mapped: BlockExport;
  readonly exportIds: { disk: string; memory: string };
  readonly diskErrors: DiskErrors;
  agentProtocol = 0;
  /** Tells a later process which memory stack this guest's next capture builds on. */
  note: (memory: LayerRef[]) => Promise<void> = () => Promise.resolve();
  private readonly undo: Undo;
  private readonly startedMs = performance.now();
  /** A drowsy guest's VMM runs, but it may have been left in a capture, or with a wrong clock. */
  private state: 'awake' | 'drowsy' | 'halted' = 'awake';
  private endedFor: string | undefined;

  private constructor(
    readonly host: Host,
    parts: Parts,
  ) {
    const { vm } = parts;
    ({ spec: this.spec, vm: this.vm, vmm: this.vmm, undo: this.undo } = parts);
    ({ disk: this.disk, memory: this.memory, mapped: this.mapped } = parts);
    this.guest = new GuestClient(() => vm.connect(), host.timeoutScale);
    void vm.exited.then(({ cause }) => this.guest.close(cause));
    this.exportIds = { disk: this.disk.served.id, memory: this.mapped.id };
    this.diskErrors = new DiskErrors(host.blockd, this.exportIds.disk, () => this.fetchFault());
  }

  /** Returns once the guest has answered. A failure leaves nothing behind. */
  static async start(host: Host, spec: MachineSpec, launch: Launch, identity?: Identity) {
    const checkLease = host.pledge();
    const undo = new Undo();
    const exportIds: string[] = [];
    const startedMs = performance.now();
    let exitCause: string | undefined;
    try {
      const memory = new LayerStack(host, spec.memory);
      undo.add(() => memory.release());
      const { disk, mapped } = await inSpan('expose layers', async () => {
        const mapped = await host.memoryExports.acquire(spec, spec.fromTemplate);
        undo.add(() => mapped.release());
        const disk = await Disk.open(host, spec.disk, spec.diskBytes);
        undo.add(() => disk.close());
        return { disk, mapped };
      });
      exportIds.push(disk.served.id, mapped.served.id);
      const vm = await host.pool.take(spec.shape, spec.parentId === null ? 'boot' : 'restore');
      undo.add(() => vm.destroy());
      void vm.exited.then(({ cause }) => (exitCause = cause));
      checkLease();
      await launch(vm, { disk: disk.served, memory: mapped.served });

      const parts = { spec, vm, vmm: host.vmm, disk, memory, mapped: mapped.served, undo };
      const machine = new Machine(host, parts);
      await inSpan('guest hello', () => machine.hello(identity));
      mapped.answered();
      machine.compactIfDeep();
      return machine;
    } catch (error) {
      const ended =
        exitCause && spec.parentId !== null && new VmmEnded(exitCause, { cause: error });
      const corrupt = (await blockdFault(host, exportIds)) === CORRUPT;
      await undo.run().catch((err: unknown) => host.log.error({ err }, 'a failed start leaked'));
      checkLease();
      if (corrupt) throw new OffshootError('corrupt', CORRUPT, { cause: error });
      throw host.blobFaults.since(startedMs, [...spec.disk, ...spec.memory]) ?? (ended || error);
    }
  }

  /**
   * Takes over a guest without a word to it, so its VMM may be stopped. Call `halt` or `thaw` next.
   * A failure ends the guest.
   */
  static async adopt(host: Host, legacy: Legacy): Promise<Machine> {
    const { spec, vm, vmm } = legacy;
    const undo = new Undo();
    try {
      const memory = new LayerStack(host, legacy.memory);
      undo.add(() => memory.release());
      const disk = await Disk.adopt(host, legacy.disk, spec.disk);
      undo.add(() => disk.close());
      const mapped = await host.memoryExports.acquire(spec, spec.fromTemplate, legacy.mapped);
      undo.add(() => mapped.release());
      undo.add(() => vm.destroy());
      return new Machine(host, { spec, vm, vmm, disk, memory, mapped: mapped.served, undo });
    } catch (error) {
      await vm.destroy();
      await undo.run();
      throw error;
    }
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
  async hello(identity?: Identity): Promise<void> {
    this.agentProtocol = (await this.guest.call('hello', { identity })).protocol;
  }

  compactIfDeep(): void {
    this.memory.compactIfDeep();
    this.disk.stack.compactIfDeep();
  }

  /** Why the VMM ended. A damaged layer shows only as a signal, so blockd is asked too. */
  async explainExit(): Promise<string> {
    const { cause } = await this.vm.exited;
    const ofBlockd = await blockdFault(this.host, Object.values(this.exportIds));
    const fault = ofBlockd ?? this.fetchFault()?.message ?? this.endedFor;
    return fault ? `${fault}, and ${cause}` : cause;
  }

  /** Safe to repeat, and never fails: what cannot be freed now is reclaimed at the next start. */
  async destroy(): Promise<void> {
    this.guest.close('the sandbox has stopped');
    await this.undo.run().catch((err: unknown) => this.host.log.error({ err }, 'a guest leaked'));
  }

  /** Ends the VMM at once, even in a capture, which then fails. `destroy` must follow. */
  kill(): void {
    // `destroy` meets the same failure, and reports it.
    this.vm.destroy().catch(() => undefined);
  }

  private fetchFault(): OffshootError | undefined {
    const { disk, memory } = this.spec;
    return this.host.blobFaults.since(this.startedMs, [...disk, ...memory]);
  }
}

/** This only adds detail to another failure, so it has none of its own. */
async function blockdFault({ blockd }: Host, exportIds: string[]): Promise<string | undefined> {
  for (const answer of await Promise.allSettled(exportIds.map((id) => blockd.stats(id)))) {
    if (answer.status === 'rejected') {
      if (isBlockdAway(answer.reason)) return "the node's blockd ended";
    } else if (answer.value.exports.some(({ corruptReads }) => corruptReads)) return CORRUPT;
  }
  return undefined;
}
