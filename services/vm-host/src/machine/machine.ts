import type { Assets } from '@offshoot/assets';
import type { BlockExport, ListedExport } from '@offshoot/block-client';
import {
  layersOf,
  OffshootError,
  UNCONFINED,
  type CommandDefaults,
  type Confines,
  type LayerRef,
  type MountedVolume,
  type Shape,
  type SnapshotManifest,
  type VmmIdentity,
} from '@offshoot/contracts';
import {
  AGENT_PROTOCOL,
  greet,
  GuestClient,
  type Identity,
  type Params,
} from '@offshoot/guest-client';
import { inSpan } from '@offshoot/telemetry';
import type { RestoreSpec, Vm } from '@offshoot/vmm';
import { isBlockdAway, lapsed, VmmEnded } from '../failures';
import { Attendance } from '../idle/attendance';
import type { Berth } from '../pool/berths';
import { noteTaken } from '../pool/measures';
import type { VmPool } from '../pool/vm-pool';
import type { BlobFaults } from '../storage/blob-faults';
import { Disk } from '../storage/disk';
import { LayerStack, type Storage } from '../storage/layer-stack';
import type { MemoryExports } from '../storage/memory-exports';
import { Confinement, type Terms, type Uplink } from './confinement';
import { DiskErrors } from './disk-errors';
import { newIdentity } from './identity';
import { Mounts } from './mounts';
import { Undo } from './undo';

const CORRUPT = 'a layer failed its checksum';
/** The first that has a network, volumes and `usage`. */
export const VOLUMES_PROTOCOL = 3;
/** The first that tells what its programs do, and that can be graded and compared. */
export const EPISODES_PROTOCOL = 5;
export const TRIM_PROTOCOL = 6;
/** Those of a guest that is no sandbox. */
const NO_TERMS: Terms = { sandboxId: '', confines: UNCONFINED };

export function requireEpisodes(agentProtocol: number): void {
  if (agentProtocol >= EPISODES_PROTOCOL) return;
  const why = "the sandbox's guest agent is from before grading and diffs";
  throw new OffshootError(
    'unsupported',
    `${why}; a disk-only pause and a resume give it a new one`,
  );
}

/** What every guest on this node is made from. */
export interface Host extends Storage, Pick<SnapshotManifest, 'nodeId' | 'vmm'> {
  assets: Pick<Assets, 'kernel' | 'initramfs'>;
  uplink: Uplink;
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
  volumes?: MountedVolume[];
  defaults: CommandDefaults;
  kernel: string;
  /** The snapshot that it is restored from. Null means that it boots. */
  parentId: string | null;
  bootKey?: string;
  /** More guests are likely to come from the same memory. */
  fromTemplate: boolean;
}

/** Boots or restores the guest. */
export type Launch = (vm: Vm, served: Omit<RestoreSpec, 'deviceState'>) => Promise<void>;

export interface Arrival {
  identity?: Identity;
  /** None of the snapshot's processes runs again. */
  stopProcesses?: true;
  terms?: Terms;
  /** Gives a machine that was built ahead, if there is one. */
  berthFor?: (spec: MachineSpec) => Berth | undefined;
  /** What the guest's memory and device state are from, unless it boots. */
  from?: Pick<SnapshotManifest, 'agentProtocol' | 'volumes' | 'throttled'>;
}

/** A guest that an earlier process ran. */
export interface Legacy {
  spec: MachineSpec;
  vm: Vm;
  vmm: VmmIdentity;
  disk: ListedExport;
  volumes: ListedExport[];
  confines: Confines;
  agentProtocol: number;
  mapped: BlockExport;
  /** Its committed memory stack, or an earlier one. */
  memory: LayerRef[];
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

  private constructor(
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

  /** Returns once the guest has answered. A failure leaves nothing behind. */
  static async start(host: Host, spec: MachineSpec, launch: Launch, arrival: Arrival = {}) {
    const { identity, stopProcesses, terms = NO_TERMS, from } = arrival;
    const checkLease = host.pledge();
    const undo = new Undo();
    const exportIds: string[] = [];
    const startedMs = performance.now();
    let exitCause: string | undefined;
    try {
      const berth = arrival.berthFor?.(spec);
      undo.add(() => berth?.destroy());
      const memory = new LayerStack(host, spec.memory);
      undo.add(() => memory.release());
      const mounts = new Mounts(host);
      undo.add(() => mounts.close());
      const { disk, mapped } = await inSpan('expose layers', async () => {
        const [mapped, disk] = await Promise.all([
          undo.keep(host.memoryExports.acquire(spec, spec.fromTemplate), (it) => it.release()),
          undo.keep(Disk.open(host, spec.disk, spec.diskBytes, berth?.disk), (it) => it.close()),
        ]);
        await mounts.open(spec.volumes ?? []);
        return { disk, mapped };
      });
      exportIds.push(...[disk, mapped, ...mounts.disks].map(({ served }) => served.id));
      const vm = await inSpan('take VMM', async () => {
        if (!berth) return host.pool.take(spec.shape, spec.parentId === null ? 'boot' : 'restore');
        noteTaken('built');
        return berth.vm;
      });
      undo.add(() => vm.destroy());
      void vm.exited.then(({ cause }) => (exitCause = cause));
      const pristine = { cpu: true, drives: !from?.throttled };
      const confinement = new Confinement(host.uplink, vm, mounts.all.length, pristine);
      await confinement.enforceNetwork(terms);
      checkLease();
      const known = from?.volumes?.length ?? 0;
      const spares = mounts.disks.slice(0, known).map(({ served }) => served);
      await launch(vm, { shape: spec.shape, disk: disk.served, memory: mapped.served, spares });

      const parts = { spec, vm, vmm: host.vmm, disk, memory, mounts, confinement, undo };
      const machine = new Machine(host, { ...parts, mapped: mapped.served });
      const hasNetwork = (from?.agentProtocol ?? AGENT_PROTOCOL) >= VOLUMES_PROTOCOL;
      const connected = hasNetwork ? confinement.slot !== undefined : undefined;
      await inSpan('guest hello', () => machine.hello({ identity, connected, stopProcesses }));
      mapped.answered();
      if (mounts.all.length > known) {
        await inSpan('mount volumes', () => mounts.mount(vm, machine.guest, known));
      }
      await confinement.enforceLimits(terms);
      machine.compactIfDeep();
      return machine;
    } catch (error) {
      const ended =
        exitCause && spec.parentId !== null && new VmmEnded(exitCause, { cause: error });
      const corrupt = (await blockdFault(host, exportIds)) === CORRUPT;
      await undo.run().catch((err: unknown) => host.log.error({ err }, 'a failed start leaked'));
      checkLease();
      if (corrupt) throw new OffshootError('corrupt', CORRUPT, { cause: error });
      throw host.blobFaults.since(startedMs, layersOf(spec)) ?? (ended || error);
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
      const mapped = await host.memoryExports.acquire(spec, spec.fromTemplate, {
        open: legacy.mapped,
      });
      undo.add(() => mapped.release());
      const mounts = new Mounts(host);
      undo.add(() => mounts.close());
      await mounts.open(spec.volumes ?? [], legacy.volumes);
      undo.add(() => vm.destroy());
      const { confines, agentProtocol } = legacy;
      await host.uplink.network?.adopt(vm, confines.network);
      const pristine = { cpu: false, drives: false };
      const confinement = new Confinement(host.uplink, vm, mounts.all.length, pristine, confines);
      const parts = { spec, vm, vmm, disk, memory, mounts, confinement, undo };
      const machine = new Machine(host, { ...parts, mapped: mapped.served });
      return Object.assign(machine, { agentProtocol, isAdopted: true });
    } catch (error) {
      await vm.destroy();
      await undo.run();
      throw error;
    }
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
    await this.undo.run().catch((err: unknown) => this.host.log.error({ err }, 'a guest leaked'));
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

/** This only adds detail to another failure, so it has none of its own. */
async function blockdFault({ blockd }: Host, exportIds: string[]): Promise<string | undefined> {
  for (const answer of await Promise.allSettled(exportIds.map((id) => blockd.stats(id)))) {
    if (answer.status === 'rejected') {
      if (isBlockdAway(answer.reason)) return "the node's blockd ended";
    } else if (answer.value.exports.some(({ corruptReads }) => corruptReads)) return CORRUPT;
  }
  return undefined;
}
