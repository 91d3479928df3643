import { chmod, copyFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { Duplex } from 'node:stream';
import type { Blockd, BlockExport } from '@offshoot/block-client';
import type {
  BootSpec,
  DriveLimits,
  FrozenState,
  MemoryCaptureSpec,
  Purpose,
  RestoreSpec,
  Served,
  Vm,
  VmmIdentity,
} from '../driver';
import { hostTscKhz } from '../host-cpu';
import type { Jail } from '../jail';
import type { JailRoot } from '../jail-root';
import { JailedVm, MAX_DEVICE_STATE_BYTES } from '../jailed-vm';
import { kernelArguments, kvmArguments } from '../kernel-arguments';
import type { VmWatch } from '../vm-watch';
import { SOCKETS, STATE_FD } from './command-line';
import { WORK_DIR } from './confinement';
import { addDisk, deviceOf, inJail, swapIn } from './drives';
import type { Qmp } from './qmp';
import { greet } from './sockets';

/** Fewer private pages are compared again in less time than the guest would lose to their marks. */
const MARK_FROM_BYTES = 32 << 20;

export interface QemuProcess {
  pid: number;
  jail: Jail;
  /** The folder that QEMU can write to. */
  work: JailRoot;
  watch: VmWatch;
}

/** A QEMU that we have spawned, before it has a guest. */
interface Empty {
  workDir: string;
  qmp: Qmp;
  agentSocket: Duplex;
  stateSocket: Duplex;
  purpose: Purpose;
  accelerator: VmmIdentity['accelerator'];
}

/**
 * A QEMU microvm whose memory is a private mapping of a blockd export. The pages that the guest
 * has written are the anonymous ones of that mapping, so QEMU itself never saves memory.
 */
export class QemuVm extends JailedVm implements Vm {
  private readonly empty: Empty | undefined;
  private qmp: Qmp | undefined;
  private agentSocket: Duplex | undefined;
  private memory: BlockExport | undefined;
  private stopped: boolean;
  /** Whether the next capture's base includes the last one. */
  private isCommitted = false;
  private latestCapture = 0;

  /** It is given `memory` if it is adopted. Its guest may then be stopped, for all we know. */
  constructor(
    private readonly process: QemuProcess,
    { empty, memory }: { empty?: Empty; memory?: BlockExport },
    private readonly blockd: Blockd,
  ) {
    super(process.pid, process.jail, process.work);
    this.empty = empty;
    this.qmp = empty?.qmp;
    this.agentSocket = empty?.agentSocket;
    this.memory = memory;
    this.stopped = !empty;
  }

  async boot(spec: BootSpec): Promise<void> {
    const { watch } = this.process;
    const { qmp, workDir, accelerator, purpose } = this.requireEmpty();
    if (purpose !== 'boot') throw new Error("only spawn(shape, 'boot') can boot");
    const files = { kernel: spec.kernelPath, initrd: spec.initramfsPath };
    for (const [name, path] of Object.entries(files)) {
      await copyFile(path, join(workDir, name));
      await chmod(join(workDir, name), 0o644);
    }
    const emulated = [
      // The kernel's own measure of the counter can fail, and the boot then hangs.
      `tsc=reliable tsc_early_khz=${hostTscKhz()}`,
      // QEMU 7.2 can leave garbage in the flags after CMPXCHG16B. The kernel's allocator runs that
      // instruction all the time, and an interrupt straight after it then panics the guest.
      'clearcpuid=cx16',
      'mitigations=off',
      // QEMU keeps translated code by its address, so at random ones each process would translate its libraries anew.
      'norandmaps',
      // Self-checks and patching that no guest needs, and that take a quarter of an emulated boot.
      'initcall_blacklist=ftrace_check_for_weak_functions,trace_eval_init,jent_mod_init noreplace-smp',
    ];
    const append = kernelArguments('serial', [
      'reboot=t no_timer_check',
      ...(accelerator === 'tcg' ? emulated : kvmArguments()),
    ]);
    await watch.during(
      'boot',
      Promise.all([
        ...Object.keys(files).map((name) => this.setMachine(name, join(WORK_DIR, name))),
        this.setMachine('append', append),
        this.assemble(spec),
        qmp.execute('cont'),
      ]),
    );
    await Promise.all(Object.keys(files).map((name) => rm(join(workDir, name))));
  }

  async build(served: Served): Promise<void> {
    await this.process.watch.during('building the machine', this.assemble(served));
  }

  async restore(spec: RestoreSpec): Promise<void> {
    const { watch } = this.process;
    const { qmp, stateSocket } = this.requireEmpty();
    stateSocket.end(spec.deviceState);
    await watch.during(
      'restore',
      Promise.all([
        qmp.event('RESUME'),
        this.memory ?? this.assemble(spec),
        ...(spec.spares ?? []).map((served, drive) => swapIn(qmp, drive, served)),
        qmp.execute('migrate-incoming', { uri: `fd:${STATE_FD}` }),
      ]),
    );
  }

  async insert(drive: number, served: BlockExport): Promise<void> {
    await this.process.watch.during(
      'inserting a drive',
      swapIn(await this.monitor(), drive, served),
    );
  }

  async limitDrives(limits: DriveLimits, spares: number): Promise<void> {
    const qmp = await this.monitor();
    const rates = {
      bps: limits.bytesPerSecond ?? 0,
      bps_rd: 0,
      bps_wr: 0,
      iops: limits.operationsPerSecond ?? 0,
      iops_rd: 0,
      iops_wr: 0,
    };
    const names = ['root', ...Array.from({ length: spares }, (_, drive) => `spare${drive}`)];
    const limit = (name: string) =>
      qmp.execute('block_set_io_throttle', { id: deviceOf(name), group: name, ...rates });
    await this.process.watch.during('limiting the drives', Promise.all(names.map(limit)));
  }

  /** QEMU serves one connection at a time, and this one lasts through captures. */
  async connect(): Promise<Duplex> {
    if (!this.agentSocket || this.agentSocket.destroyed) {
      this.agentSocket = await this.process.work.connect(SOCKETS.agent);
    }
    return this.agentSocket;
  }

  async freeze({ base, out, final }: MemoryCaptureSpec): Promise<FrozenState> {
    const { watch, work } = this.process;
    const qmp = await this.monitor();
    const { memory } = this;
    if (!memory) throw new Error('this VMM runs no guest');
    this.stopped = true;
    await watch.during(
      'saving devices',
      Promise.all([
        qmp.execute('stop'),
        qmp.execute('xen-save-devices-state', { filename: join(WORK_DIR, 'state'), live: false }),
      ]),
    );
    const deviceState = await work.read('state', MAX_DEVICE_STATE_BYTES);
    const { path: mappedPath, sizeBytes } = memory;
    const marks = { trust: this.isCommitted, setFromBytes: final ? undefined : MARK_FROM_BYTES };
    const capture = ++this.latestCapture;
    this.isCommitted = false;
    await this.blockd.captureProcess({ pid: this.pid, mappedPath, marks, sizeBytes, base, out });
    const commit = () => {
      this.isCommitted ||= capture === this.latestCapture;
      return Promise.resolve();
    };
    return { deviceState, finishMemory: () => Promise.resolve(), commit };
  }

  async resume(): Promise<void> {
    if (!this.stopped) return;
    const qmp = await this.monitor();
    await this.process.watch.during('resume', qmp.execute('cont'));
    this.stopped = false;
  }

  private requireEmpty(): Empty {
    if (!this.empty) throw new Error('this VMM has a guest already');
    return this.empty;
  }

  /** QEMU accepts us only after the earlier owner's connection, so none of its commands can follow ours. */
  private async monitor(): Promise<Qmp> {
    return (this.qmp ??= await greet(this.process.watch, this.process.work));
  }

  private setMachine(property: string, value: string): Promise<void> {
    return this.requireEmpty().qmp.execute('qom-set', { path: '/machine', property, value });
  }

  private async assemble({ disk, memory }: Served): Promise<void> {
    const { qmp } = this.requireEmpty();
    this.memory = memory;
    await Promise.all([
      qmp.execute('object-add', {
        'qom-type': 'memory-backend-file',
        id: 'ram',
        size: memory.sizeBytes,
        'mem-path': inJail(memory),
        share: false,
      }),
      this.setMachine('memory-backend', '/objects/ram'),
      addDisk(qmp, 'root', disk),
      qmp.execute('x-exit-preconfig'),
    ]);
  }
}
