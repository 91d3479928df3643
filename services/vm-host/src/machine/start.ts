import { layersOf, OffshootError, UNCONFINED, type SnapshotManifest } from '@offshoot/contracts';
import { AGENT_PROTOCOL, type Identity } from '@offshoot/guest-client';
import { inSpan } from '@offshoot/telemetry';
import type { RestoreSpec, Vm } from '@offshoot/vmm';
import { VmmEnded } from '../failures';
import type { Berth } from '../pool/berths';
import { noteTaken } from '../pool/measures';
import { Disk } from '../storage/disk';
import { LayerStack } from '../storage/layer-stack';
import { VOLUMES_PROTOCOL } from './agent-protocols';
import { blockdFault, CORRUPT } from './blockd-fault';
import { Confinement, type Terms } from './confinement';
import type { Host } from './host';
import { Machine, type MachineSpec } from './machine';
import { Mounts } from './mounts';
import { Undo } from './undo';

/** Those of a guest that is no sandbox. */
const NO_TERMS: Terms = { sandboxId: '', confines: UNCONFINED };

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

/** Returns once the guest has answered. A failure leaves nothing behind. */
export async function startMachine(
  host: Host,
  spec: MachineSpec,
  launch: Launch,
  arrival: Arrival = {},
) {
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
    const ended = exitCause && spec.parentId !== null && new VmmEnded(exitCause, { cause: error });
    const corrupt = (await blockdFault(host, exportIds)) === CORRUPT;
    await undo.run().catch((err: unknown) => host.log.error({ err }, 'a failed start leaked'));
    checkLease();
    if (corrupt) throw new OffshootError('corrupt', CORRUPT, { cause: error });
    throw host.blobFaults.since(startedMs, layersOf(spec)) ?? (ended || error);
  }
}
