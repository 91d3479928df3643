import { chmod, copyFile, rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import type { Duplex } from 'node:stream';
import type { BlockExport, Blockd } from '@offshoot/block-client';
import type {
  BootSpec,
  FrozenState,
  MemoryCaptureSpec,
  Purpose,
  RestoreSpec,
  Vm,
  VmExit,
  VmmIdentity,
} from '../driver';
import { hostTscKhz } from '../host-cpu';
import { readJailFile, type Jail } from '../jail';
import { kernelArguments, kvmArguments } from '../kernel-arguments';
import type { VmWatch } from '../vm-watch';
import { STATE_FD } from './command-line';
import { BLOCKS_DIR, WORK_DIR } from './confinement';
import type { Qmp } from './qmp';

const MAX_DEVICE_STATE_BYTES = 4 << 20;

export interface QemuProcess {
  pid: number;
  jail: Jail;
  workDir: string;
  watch: VmWatch;
  qmp: Qmp;
  agentSocket: Duplex;
  stateSocket: Duplex;
  purpose: Purpose;
  accelerator: VmmIdentity['accelerator'];
}

const inJail = (served: BlockExport) => join(BLOCKS_DIR, basename(served.path));

/**
 * A QEMU microvm whose memory is a private mapping of a blockd export. The pages that the guest
 * has written are the anonymous ones of that mapping, so QEMU itself never saves memory.
 */
export class QemuVm implements Vm {
  readonly pid: number;
  readonly exited: Promise<VmExit>;
  private memory: BlockExport | undefined;
  private stopped = false;

  constructor(
    private readonly process: QemuProcess,
    private readonly blockd: Blockd,
  ) {
    this.pid = process.pid;
    this.exited = process.jail.exited;
  }

  async boot(spec: BootSpec): Promise<void> {
    const { qmp, watch, workDir, accelerator } = this.process;
    if (this.process.purpose !== 'boot') throw new Error("only spawn(shape, 'boot') can boot");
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
        this.build(spec),
        qmp.execute('cont'),
      ]),
    );
    await Promise.all(Object.keys(files).map((name) => rm(join(workDir, name))));
  }

  async restore(spec: RestoreSpec): Promise<void> {
    const { qmp, watch, stateSocket } = this.process;
    stateSocket.end(spec.deviceState);
    await watch.during(
      'restore',
      Promise.all([
        qmp.event('RESUME'),
        this.build(spec),
        qmp.execute('migrate-incoming', { uri: `fd:${STATE_FD}` }),
      ]),
    );
  }

  connect(): Promise<Duplex> {
    const { agentSocket } = this.process;
    return agentSocket.destroyed
      ? Promise.reject(new Error('the channel to the guest is closed'))
      : Promise.resolve(agentSocket);
  }

  async freeze({ base, out }: MemoryCaptureSpec): Promise<FrozenState> {
    const { qmp, watch, workDir } = this.process;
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
    const deviceState = await readJailFile(join(workDir, 'state'), MAX_DEVICE_STATE_BYTES);
    const { path: mappedPath, sizeBytes } = memory;
    await this.blockd.captureProcess({ pid: this.pid, mappedPath, sizeBytes, base, out });
    // Each capture is compared with its base, so there is nothing to finish or to remember.
    const done = () => Promise.resolve();
    return { deviceState, finishMemory: done, commit: done };
  }

  async resume(): Promise<void> {
    if (!this.stopped) return;
    await this.process.watch.during('resume', this.process.qmp.execute('cont'));
    this.stopped = false;
  }

  destroy(): Promise<void> {
    return this.process.jail.destroy();
  }

  private setMachine(property: string, value: string): Promise<void> {
    return this.process.qmp.execute('qom-set', { path: '/machine', property, value });
  }

  private async build({ disk, memory }: { disk: BlockExport; memory: BlockExport }): Promise<void> {
    const { qmp } = this.process;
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
      qmp.execute('blockdev-add', {
        driver: 'file',
        'node-name': 'root',
        filename: inJail(disk),
        locking: 'off',
        discard: 'unmap',
      }),
      qmp.execute('x-exit-preconfig'),
    ]);
  }
}
