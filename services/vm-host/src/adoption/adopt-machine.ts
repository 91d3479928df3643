import type { BlockExport, ListedExport } from '@offshoot/block-client';
import type { Confines, LayerRef, VmmIdentity } from '@offshoot/contracts';
import type { Vm } from '@offshoot/vmm';
import { Confinement } from '../machine/confinement';
import type { Host } from '../machine/host';
import { Machine, type MachineSpec } from '../machine/machine';
import { Mounts } from '../machine/mounts';
import { Undo } from '../machine/undo';
import { Disk } from '../storage/disk';
import { LayerStack } from '../storage/layer-stack';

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

/**
 * Takes over a guest without a word to it, so its VMM may be stopped. Call `halt` or `thaw` next.
 * A failure ends the guest.
 */
export async function adoptMachine(host: Host, legacy: Legacy): Promise<Machine> {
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
