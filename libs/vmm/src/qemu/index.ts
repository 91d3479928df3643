import { execFile } from 'node:child_process';
import { chown, mkdir, stat } from 'node:fs/promises';
import { basename, join } from 'node:path';
import type { Duplex } from 'node:stream';
import { json } from 'node:stream/consumers';
import { promisify } from 'node:util';
import type { Blockd } from '@offshoot/block-client';
import * as z from 'zod';
import type { MachineShape, Purpose, Vm, VmmDriver, VmmIdentity } from '../driver';
import { hostCpuFeatures } from '../host-cpu';
import type { Jail } from '../jail';
import { JailRoot } from '../jail-root';
import { Jails } from '../jails';
import { VmWatch } from '../vm-watch';
import {
  AGENT_FD,
  EMULATED_CPU,
  QEMU_COMMAND,
  qemuArguments,
  QMP_FD,
  SOCKETS,
  STATE_FD,
} from './command-line';
import { confine, FILTER_FD, INFO_FD, probeQemu, WORK_DIR } from './confinement';
import { QemuVm } from './qemu-vm';
import { smallPagesFilter } from './small-pages';
import { greet, listening, monitorsReady } from './sockets';

const STEP_TIMEOUT_MS = 120_000;

export interface QemuOptions {
  accelerator: VmmIdentity['accelerator'];
  runDir: string;
  blockd: Blockd;
  timeoutScale: number;
  /** Gives each guest's NIC a tap. Needs root. */
  tap?: boolean;
}

const workDirOf = (jail: Jail) => join(jail.dir, 'work');

/** A jail's user is in no group, so it gets a device node of its own. */
async function deviceFor(jail: Jail, path: string): Promise<string> {
  if (jail.uid === null || ((await stat(path)).mode & 0o006) === 0o006) return path;
  const node = join(jail.dir, basename(path));
  await promisify(execFile)('cp', ['-a', path, node]);
  await chown(node, jail.uid, jail.uid);
  return node;
}

async function start(
  jail: Jail,
  shape: MachineShape,
  purpose: Purpose,
  options: QemuOptions,
): Promise<Vm> {
  const { accelerator, blockd, tap } = options;
  const workDir = workDirOf(jail);
  await mkdir(workDir, { mode: 0o700 });
  if (jail.uid !== null) await chown(workDir, jail.uid, jail.uid);
  const kvmDevice = accelerator === 'kvm' ? await deviceFor(jail, '/dev/kvm') : null;
  const tunDevice = tap ? await deviceFor(jail, '/dev/net/tun') : null;
  const child = jail.launch(
    [
      ...confine({ workDir, blocksDir: blockd.mountDir, uid: jail.uid, kvmDevice, tunDevice }),
      ...[...QEMU_COMMAND, ...qemuArguments(shape, accelerator, { socketsDir: WORK_DIR, tap })],
      // A QEMU that waits for state loads no firmware, so it cannot boot.
      ...(purpose === 'restore' ? ['-incoming', 'defer'] : []),
    ],
    5,
  );
  // A socket breaks only when QEMU ends, which `watch` reports.
  const socket = (fd: number) => (child.stdio.at(fd) as Duplex).on('error', () => undefined);
  socket(AGENT_FD).destroy();
  socket(FILTER_FD).end(smallPagesFilter(shape.memoryMib * 2 ** 20));
  const inherited = socket(QMP_FD);
  const stateSocket = socket(STATE_FD);
  const info = json(socket(INFO_FD));
  // If bubblewrap fails before it reports, its own message explains more than a parse error.
  info.catch(() => undefined);
  const { watch, work } = await reach(jail, options);
  try {
    await monitorsReady(watch, inherited);
    // Connected ahead, so that a restored guest never sees its host away.
    const agentSocket = await listening(watch, work, SOCKETS.agent);
    const qmp = await greet(watch, work);
    const { 'child-pid': pid } = z.object({ 'child-pid': z.number() }).parse(await info);
    const empty = { workDir, qmp, agentSocket, stateSocket, accelerator, purpose };
    return new QemuVm({ pid, jail, work, watch }, { empty }, blockd);
  } catch (error) {
    await work.close();
    throw error;
  }
}

async function reach(jail: Jail, { timeoutScale }: QemuOptions) {
  const watch = new VmWatch(jail, STEP_TIMEOUT_MS * timeoutScale);
  return { watch, work: await JailRoot.open(workDirOf(jail), jail.uid ?? -1) };
}

/** QEMU's microvm machine, on KVM or under emulation. It needs blockd's FUSE front end. */
export async function createQemuDriver(options: QemuOptions): Promise<VmmDriver> {
  const { usable, reason, version } = await probeQemu();
  if (!usable) throw new Error(reason);
  const { accelerator, blockd } = options;
  const jails = new Jails(options.runDir);
  return {
    identity: {
      name: 'qemu',
      version,
      accelerator,
      cpuFeatures: accelerator === 'kvm' ? hostCpuFeatures() : EMULATED_CPU,
    },
    async spawn(shape, purpose = 'restore') {
      const jail = await jails.create(shape);
      try {
        return await start(jail, shape, purpose, options);
      } catch (error) {
        await jail.destroy();
        throw error;
      }
    },
    adopt: ({ id, pid, memory }) =>
      jails.adopt(id, pid, async (jail) => {
        return new QemuVm({ pid, jail, ...(await reach(jail, options)) }, { memory }, blockd);
      }),
    killAllBut: (ids) => jails.killAllBut(ids),
  };
}
