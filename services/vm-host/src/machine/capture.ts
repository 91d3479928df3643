import { stat } from 'node:fs/promises';
import type { SnapshotOrigin } from '@offshoot/contracts';
import { isGuestError } from '@offshoot/guest-client';
import { allEnded } from '@offshoot/service';
import { inSpan } from '@offshoot/telemetry';
import type { FrozenState } from '@offshoot/vmm';
import { sha256, type Snapshot } from '../storage/device-state';
import type { Machine } from './machine';

const FREEZE_DEADLINE_MS = 30_000;

export interface CapturePlan {
  id: string;
  origin: SnapshotOrigin;
  /** Leaves the guest stopped after a success, for a caller that is about to destroy it. */
  final: boolean;
  /** Takes hold of the snapshot. If it throws, the capture has failed. */
  keep(snapshot: Snapshot): Promise<void>;
}

/**
 * Stops the guest's programs, so that none runs in a restored guest before its clock and identity
 * are set. A pause goes ahead without that, because saving a hung guest beats losing it.
 */
export async function freezePrograms(
  { guest, host }: Machine,
  { origin }: CapturePlan,
): Promise<void> {
  try {
    await guest.call('freeze', {}, { deadlineMs: FREEZE_DEADLINE_MS * host.timeoutScale });
  } catch (error) {
    const hung = isGuestError(error, 'unresponsive');
    if (!hung || origin.kind !== 'pause') throw error;
  }
}

/** Completes the guest's sealed disks, and describes all of its snapshot but the memory. */
export async function manifestOf(machine: Machine, { id, origin }: CapturePlan) {
  const { host, spec, vmm, agentProtocol, confinement } = machine;
  const { parentId, bootKey, shape, diskBytes, defaults, kernel } = spec;
  const [disk, volumes] = [await machine.disk.finish(), await machine.mounts.finish()];
  return {
    version: 1 as const,
    id,
    origin,
    parentId,
    bootKey,
    nodeId: host.nodeId,
    shape,
    diskBytes,
    disk,
    defaults,
    vmm,
    kernel,
    agentProtocol,
    ...(volumes.length > 0 && { volumes }),
    ...(confinement.isThrottled && { throttled: true as const }),
  };
}

const release = (machine: Machine) => machine.goOn('after its capture');

/**
 * Captures a running guest. Its memory layer joins the guest's stack only when all has succeeded,
 * so a failure leaves the guest running, and the next capture holds these changes too.
 */
export async function capture(machine: Machine, plan: CapturePlan): Promise<Snapshot> {
  const { host, vm, disks, memory, mounts, guest } = machine;
  // A volume is saved from its layers alone, so they must lack nothing that the guest has cached.
  const syncVolumes = async () => {
    if (plan.origin.kind !== 'fork')
      await mounts.sync(guest, FREEZE_DEADLINE_MS * host.timeoutScale);
  };
  await inSpan('prepare capture', async () => {
    await syncVolumes();
    await Promise.all([
      ...disks.map((disk) => disk.prepare()),
      memory.applyMerge(({ stack }) => machine.note(stack)),
    ]);
  });

  // Taken first, so that the snapshot holds all that was acknowledged before this time.
  const createdAt = new Date().toISOString();
  const layer = host.layers.reserve();
  const out = host.layers.pathOf(layer);
  let released: Promise<void> | undefined;
  try {
    const frozen = await inSpan('guest stall', async (): Promise<FrozenState> => {
      guest.suspend();
      await freezePrograms(machine, plan);
      await syncVolumes();
      const state = await vm.freeze({ base: memory.paths, out, final: plan.final });
      for (const disk of disks) await disk.seal();
      if (!plan.final) await (released = release(machine));
      return state;
    });
    const described = await inSpan('finish layers', async () => {
      const describing = manifestOf(machine, plan);
      await allEnded<unknown>([frozen.finishMemory(), describing]);
      return describing;
    });
    const memoryLayer = { id: layer.id, fileBytes: (await stat(out)).size };
    const { deviceState } = frozen;
    const snapshot: Snapshot = {
      deviceState,
      manifest: {
        ...described,
        createdAt,
        memory: [...memory.refs, memoryLayer],
        deviceStateSha256: sha256(deviceState),
      },
    };
    await inSpan('keep snapshot', () => plan.keep(snapshot));
    if (plan.final) return snapshot;
    memory.push(memoryLayer);
    // A commit makes the VMM forget these changes, so a later process must know of the layer first.
    // Uncommitted, they are only compared once more by the next capture.
    await machine
      .note(memory.refs)
      .then(() => frozen.commit())
      .catch((err: unknown) => host.log.warn({ err }, 'a commit failed'));
    machine.compactIfDeep();
    return snapshot;
  } catch (error) {
    // If this fails too, the caller needs to hear that the sandbox is lost.
    await (released ?? release(machine));
    throw error;
  } finally {
    host.layers.release([layer]);
  }
}
