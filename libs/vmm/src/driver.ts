import type { Duplex } from 'node:stream';
import type { BlockExport } from '@offshoot/block-client';

/** Empty drives that every guest has after its root disk: four for volumes, one for `/grader`. */
export const SPARE_DRIVES = 5;

/** The NIC's other end, in the VMM's own network namespace. It starts with no address. */
export const TAP = 'tap0';

/** Null means no limit. */
export interface DriveLimits {
  bytesPerSecond: number | null;
  operationsPerSecond: number | null;
}

export interface MachineShape {
  vcpus: number;
  memoryMib: number;
}

/** What a snapshot must match to be restored by a driver. */
export interface VmmIdentity {
  name: 'firecracker' | 'qemu';
  version: string;
  accelerator: 'kvm' | 'tcg';
  /** The CPU features that guests may rely on, as sorted words. A host needs them all. */
  cpuFeatures: string;
}

export interface BootSpec {
  shape: MachineShape;
  kernelPath: string;
  initramfsPath: string;
  disk: BlockExport;
  /** An empty memory stack of the guest's size, for a VMM that can only track a mapped file. */
  memory: BlockExport;
}

export interface Served {
  disk: BlockExport;
  memory: BlockExport;
}

export interface RestoreSpec extends Served {
  shape: MachineShape;
  deviceState: Buffer;
  /** What its first spare drives held. */
  spares?: BlockExport[];
}

/** Writes the guest memory that differs from `base` (layer paths, lowest first) to `out`. */
export interface MemoryCaptureSpec {
  base: string[];
  out: string;
  /** The guest is unlikely to run again. */
  final?: boolean;
}

export interface VmExit {
  /** How the process ended, with the tail of its log and of the guest's console. */
  cause: string;
}

/**
 * One VMM process. It is spawned empty, so that a pool can make it ahead, and then runs one
 * guest by `boot` or `restore`. After either of those fails, only `destroy` may be called.
 */
export interface Vm {
  /** Names its jail, by which a later process can `adopt` it. */
  readonly id: string;
  /** The VMM's own process, as the host sees it. */
  readonly pid: number;
  /** Resolves when the process has ended, for any reason. Never rejects. */
  readonly exited: Promise<VmExit>;

  boot(spec: BootSpec): Promise<void>;
  /** Does ahead all of a restore onto these exports that needs no snapshot. They may be vacant. */
  build(served: Served): Promise<void>;
  /** Loads the state and lets the guest run. */
  restore(spec: RestoreSpec): Promise<void>;

  /** Puts an export in a spare drive of a running guest, which then reads it as a disk. */
  insert(drive: number, served: BlockExport): Promise<void>;
  /** Limits the root disk, and each of the first `spares` drives. A snapshot may keep that. */
  limitDrives(limits: DriveLimits, spares: number): Promise<void>;
  /** In percent of one processor. Needs root. */
  limitCpu(percent: number | null): Promise<void>;

  /** Opens a byte stream to the guest agent. A capture may close it; open another then. */
  connect(): Promise<Duplex>;

  /**
   * Stops the vCPUs, drains and flushes the drives, and saves device state and whatever memory
   * must be copied before the guest moves. The guest stays stopped until `resume` or `destroy`,
   * also when this rejects.
   */
  freeze(memory: MemoryCaptureSpec): Promise<FrozenState>;
  /** Lets a stopped guest run. Does nothing to one that is running. */
  resume(): Promise<void>;
  /** Stops the process, as the node's warden does. No call runs out of time until `thaw`. */
  halt(): void;
  /** Continues the process, whoever stopped it. */
  thaw(): void;

  /** Ends the process and removes its files, cgroup and namespaces. Safe to repeat. */
  destroy(): Promise<void>;
}

export interface FrozenState {
  deviceState: Buffer;
  /** Completes the memory layer at `out`. The guest may be running again by then. */
  finishMemory(): Promise<void>;
  /**
   * Declares that the layer is now part of the next capture's `base`. If this is never called,
   * the next capture holds these changes too.
   */
  commit(): Promise<void>;
}

/** What `adopt` must be told of a VM that runs a guest. */
export interface VmRecord {
  id: string;
  pid: number;
  shape: MachineShape;
  memory: BlockExport;
}

export type Purpose = 'restore' | 'boot';

export interface VmmDriver {
  readonly identity: VmmIdentity;
  /** Starts an empty VMM process in its own jail, to restore a guest of this shape, or to boot one. */
  spawn(shape: MachineShape, purpose?: Purpose): Promise<Vm>;
  /**
   * Takes over a VM whose owner has died, and rejects if it has ended too. The VMM is asked nothing,
   * so it may be stopped. A capture may have been cut short: call `thaw` and `resume` before all else.
   */
  adopt(record: VmRecord): Promise<Vm>;
  /** Kills every VMM that this driver has spawned or adopted, even one that is starting, but these. */
  killAllBut(ids: Set<string>): Promise<void>;
}
