import { execFile } from 'node:child_process';
import { chown, mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { Duplex } from 'node:stream';
import { json } from 'node:stream/consumers';
import { promisify } from 'node:util';
import type { Blockd } from '@offshoot/block-client';
import { z } from 'zod';
import type { MachineShape, Purpose, Vm, VmmDriver, VmmIdentity } from '../driver';
import { hostCpuFeatures } from '../host-cpu';
import { Jail } from '../jail';
import { VmWatch } from '../vm-watch';
import {
  AGENT_FD,
  EMULATED_CPU,
  QEMU_COMMAND,
  QMP_FD,
  qemuArguments,
  STATE_FD,
} from './command-line';
import { confine, INFO_FD, probeQemu } from './confinement';
import { QemuVm } from './qemu-vm';
import { Qmp } from './qmp';

const STEP_TIMEOUT_MS = 120_000;

export interface QemuOptions {
  accelerator: VmmIdentity['accelerator'];
  runDir: string;
  blockd: Blockd;
  timeoutScale: number;
}

/** A jail's user is in no group, so it gets a device node of its own. */
async function kvmDeviceFor(jail: Jail): Promise<string> {
  if (jail.uid === null) return '/dev/kvm';
  const node = join(jail.dir, 'kvm');
  await promisify(execFile)('cp', ['-a', '/dev/kvm', node]);
  await chown(node, jail.uid, jail.uid);
  return node;
}

async function start(
  jail: Jail,
  shape: MachineShape,
  purpose: Purpose,
  options: QemuOptions,
): Promise<Vm> {
  const { accelerator, blockd } = options;
  const workDir = join(jail.dir, 'work');
  await mkdir(workDir, { mode: 0o700 });
  if (jail.uid !== null) await chown(workDir, jail.uid, jail.uid);
  const kvmDevice = accelerator === 'kvm' ? await kvmDeviceFor(jail) : null;
  const child = jail.launch(
    [
      ...confine({ workDir, blocksDir: blockd.mountDir, uid: jail.uid, kvmDevice }),
      ...[...QEMU_COMMAND, ...qemuArguments(shape, accelerator)],
      // A QEMU that waits for state loads no firmware, so it cannot boot.
      ...(purpose === 'restore' ? ['-incoming', 'defer'] : []),
    ],
    4,
  );
  // A socket breaks only when QEMU ends, which `watch` reports.
  const socket = (fd: number) => (child.stdio.at(fd) as Duplex).on('error', () => undefined);
  const [agentSocket, stateSocket] = [socket(AGENT_FD), socket(STATE_FD)];
  const qmp = new Qmp(socket(QMP_FD));
  const watch = new VmWatch(jail.exited, STEP_TIMEOUT_MS * options.timeoutScale);
  const info = json(socket(INFO_FD));
  // If bubblewrap fails before it reports, its own message explains more than a parse error.
  info.catch(() => undefined);
  await watch.during('starting QEMU', qmp.execute('qmp_capabilities'));
  const { 'child-pid': pid } = z.object({ 'child-pid': z.number() }).parse(await info);
  return new QemuVm(
    { pid, jail, workDir, watch, qmp, agentSocket, stateSocket, accelerator, purpose },
    blockd,
  );
}

/** QEMU's microvm machine, on KVM or under emulation. It needs blockd's FUSE front end. */
export async function createQemuDriver(options: QemuOptions): Promise<VmmDriver> {
  const { usable, reason, version } = await probeQemu();
  if (!usable) throw new Error(reason);
  const { accelerator } = options;
  return {
    identity: {
      name: 'qemu',
      version,
      accelerator,
      cpuFeatures: accelerator === 'kvm' ? hostCpuFeatures() : EMULATED_CPU,
    },
    async spawn(shape, purpose = 'restore') {
      const jail = await Jail.create(options.runDir, shape);
      try {
        return await start(jail, shape, purpose, options);
      } catch (error) {
        await jail.destroy();
        throw error;
      }
    },
  };
}
