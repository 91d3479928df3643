import type { BlockExport } from '@offshoot/block-client';
import {
  OffshootError,
  type CommandDefaults,
  type LayerRef,
  type Shape,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { GuestClient, type Identity } from '@offshoot/guest-client';
import { inSpan } from '@offshoot/telemetry';
import type { Vm } from '@offshoot/vmm';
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

/** One guest, and all that it holds on this node. */
export class Machine {
  agentProtocol = 0;
  readonly diskErrors: DiskErrors;
  private readonly startedMs = performance.now();

  private constructor(
    readonly host: Host,
    readonly spec: MachineSpec,
    readonly vm: Vm,
    readonly guest: GuestClient,
    readonly disk: Disk,
    /** Guest memory as of the last committed capture. */
    readonly memory: LayerStack,
    readonly exportIds: { disk: string; memory: string },
    private readonly undo: Undo,
  ) {
    this.diskErrors = new DiskErrors(host.blockd, exportIds.disk, () => this.fetchFault());
  }

  /** Returns once the guest has answered. A failure leaves nothing behind. */
  static async start(host: Host, spec: MachineSpec, launch: Launch, identity?: Identity) {
    const undo = new Undo();
    const exportIds: string[] = [];
    const startedMs = performance.now();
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
      await launch(vm, { disk: disk.served, memory: mapped.served });

      const guest = new GuestClient(() => vm.connect(), host.timeoutScale);
      void vm.exited.then(({ cause }) => guest.close(cause));
      const ids = { disk: disk.served.id, memory: mapped.served.id };
      const machine = new Machine(host, spec, vm, guest, disk, memory, ids, undo);
      await inSpan('guest hello', () => machine.hello(identity));
      mapped.answered();
      machine.compactIfDeep();
      return machine;
    } catch (error) {
      const corrupt = await sawCorruption(host, exportIds);
      await undo.run().catch((err: unknown) => host.log.error({ err }, 'a failed start leaked'));
      if (corrupt) throw new OffshootError('corrupt', CORRUPT, { cause: error });
      throw host.blobFaults.since(startedMs, [...spec.disk, ...spec.memory]) ?? error;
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
    const corrupt = await sawCorruption(this.host, Object.values(this.exportIds));
    const fault = corrupt ? CORRUPT : this.fetchFault()?.message;
    return fault ? `${fault}, and ${cause}` : cause;
  }

  /** Safe to repeat, and never fails: what cannot be freed now is reclaimed at the next start. */
  async destroy(): Promise<void> {
    this.guest.close('the sandbox has stopped');
    await this.undo.run().catch((err: unknown) => this.host.log.error({ err }, 'a guest leaked'));
  }

  private fetchFault(): OffshootError | undefined {
    const { disk, memory } = this.spec;
    return this.host.blobFaults.since(this.startedMs, [...disk, ...memory]);
  }
}

async function sawCorruption({ blockd }: Host, exportIds: string[]): Promise<boolean> {
  // This only adds detail to another failure, so it has none of its own.
  const answers = await Promise.allSettled(exportIds.map((id) => blockd.stats(id)));
  return answers.some(
    (answer) => answer.status === 'fulfilled' && answer.value.exports.some((e) => e.corruptReads),
  );
}
