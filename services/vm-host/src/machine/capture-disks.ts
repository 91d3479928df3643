import { inSpan } from '@offshoot/telemetry';
import { sha256, type Snapshot } from '../storage/device-state';
import { freezePrograms, manifestOf, type CapturePlan } from './capture';
import type { Machine } from './machine';

const SYNC_DEADLINE_MS = 600_000;

/** Captures a guest's disks and nothing else, for a caller that is about to destroy it. */
export async function captureDisks(machine: Machine, plan: CapturePlan): Promise<Snapshot> {
  const { guest, host, disks } = machine;
  const sync = () => guest.call('sync', {}, { deadlineMs: SYNC_DEADLINE_MS * host.timeoutScale });
  await inSpan('prepare capture', async () => {
    await sync();
    await Promise.all(disks.map((disk) => disk.prepare()));
  });
  const createdAt = new Date().toISOString();
  try {
    await inSpan('guest stall', async () => {
      guest.suspend();
      await freezePrograms(machine, plan);
      // Its cache is about to be lost, so a guest that cannot write it out is not paused.
      await sync();
      for (const mounted of machine.mounts.all) mounted.isSynced = true;
      await Promise.all(disks.map((disk) => disk.seal()));
    });
    const deviceState = Buffer.alloc(0);
    const manifest = {
      ...(await manifestOf(machine, plan)),
      createdAt,
      memory: [],
      deviceStateSha256: sha256(deviceState),
      diskOnly: true as const,
      bootKey: undefined,
      throttled: undefined,
    };
    await inSpan('keep snapshot', () => plan.keep({ manifest, deviceState }));
    return { manifest, deviceState };
  } catch (error) {
    await machine.goOn('after its capture');
    throw error;
  }
}
