import { probeFrontEnds, type Blockd, type FrontEnd } from '@offshoot/block-client';
import type { Assets } from '@offshoot/assets';
import type { VmmDriver, VmmIdentity } from './driver';
import { createFirecrackerDriver } from './firecracker';
import { probeKvm, type Probe } from './kvm-probe';
import { createQemuDriver } from './qemu';
import { probeQemu } from './qemu/confinement';

export type Capabilities = Record<'kvm' | 'firecracker' | 'qemu' | FrontEnd, Probe>;

/** What an operator asks for. Anything but `auto` is honoured or refused. */
export interface Preference {
  vmm: VmmIdentity['name'] | 'auto';
  frontEnd: FrontEnd | 'auto';
}

export interface Selection {
  vmm: VmmIdentity['name'];
  accelerator: VmmIdentity['accelerator'];
  frontEnd: FrontEnd;
  /** One sentence on why. */
  reason: string;
}

function probeFirecracker({ firecracker, firecrackerAbsence }: Assets, kvm: Probe): Probe {
  if (!kvm.usable) return { usable: false, reason: `it needs KVM, and ${kvm.reason}` };
  if (!firecracker) return { usable: false, reason: firecrackerAbsence ?? 'it is not installed' };
  if (process.getuid?.() !== 0) return { usable: false, reason: 'its jailer needs root' };
  return { usable: true, reason: `Firecracker ${firecracker.version} and its jailer are at hand` };
}

/** Finds out what this machine and this user can run. */
export async function probeMachine(assets: Assets): Promise<Capabilities> {
  const kvm = probeKvm();
  const [qemu, frontEnds] = await Promise.all([probeQemu(), probeFrontEnds(assets.blockd)]);
  return { kvm, firecracker: probeFirecracker(assets, kvm), qemu, ...frontEnds };
}

/** Picks Firecracker with ublk where it can, and throws, with the cause, if nothing works. */
export function select(can: Capabilities, wanted: Preference): Selection {
  const best = can.firecracker.usable || wanted.frontEnd === 'ublk' ? 'firecracker' : 'qemu';
  const vmm = wanted.vmm === 'auto' ? best : wanted.vmm;
  const fitting = vmm === 'firecracker' && can.ublk.usable ? 'ublk' : 'fuse';
  const frontEnd = wanted.frontEnd === 'auto' ? fitting : wanted.frontEnd;
  if (vmm === 'qemu' && frontEnd === 'ublk') {
    throw new Error('QEMU opens its memory file for writing, so it needs the fuse front end');
  }
  for (const part of [vmm, frontEnd] as const) {
    if (!can[part].usable) throw new Error(`${part} cannot be used here: ${can[part].reason}`);
  }
  const reasons = [
    wanted.vmm !== 'auto' && `${vmm} was asked for`,
    wanted.frontEnd !== 'auto' && `${frontEnd} was asked for`,
    wanted.vmm === 'auto' && vmm === 'qemu' && `no Firecracker: ${can.firecracker.reason}`,
    vmm === 'firecracker' && !can.ublk.usable && `no ublk: ${can.ublk.reason}`,
  ].filter(Boolean);
  return {
    vmm,
    accelerator: can.kvm.usable ? 'kvm' : 'tcg',
    frontEnd,
    reason: reasons.join('; ') || 'KVM, Firecracker and ublk all work here',
  };
}

export interface DriverOptions {
  assets: Assets;
  runDir: string;
  blockd: Blockd;
  /** Multiplies every deadline, for very slow machines. */
  timeoutScale: number;
  /** Gives each VMM a tap, for which it needs root. Firecracker has one in any case. */
  tap?: boolean;
}

export function createDriver(
  { vmm, accelerator }: Selection,
  { assets: { firecracker }, ...options }: DriverOptions,
): Promise<VmmDriver> {
  if (vmm === 'qemu') return createQemuDriver({ accelerator, ...options });
  if (!firecracker) throw new Error('Firecracker is not installed');
  return createFirecrackerDriver({ ...firecracker, ...options });
}
