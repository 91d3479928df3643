import { setTimeout as sleep } from 'node:timers/promises';
import { randomId, type Bootable } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import { capture } from '../machine/capture';
import { layersOf, type Snapshot } from '../storage/snapshots';
import type { Errands } from './errands';
import { warmUp } from './warm-up';

/** The kernel reports its free pages two seconds after boot. Left undone, every clone does it. */
const SETTLE_MS = 2500;

export interface FirstBoot extends Snapshot {
  /** What its start command wrote. */
  output: string;
}

/**
 * Boots an image and captures it. The caller then holds the snapshot's layers, which are not synced:
 * a crash costs only another boot. `unhurried` says that no create is waiting.
 */
export async function firstBoot(
  errands: Errands,
  bootable: Bootable,
  { key, unhurried }: { key: string; unhurried: boolean },
): Promise<FirstBoot> {
  const machine = await errands.boot(bootable);
  try {
    const settled = unhurried ? sleep(SETTLE_MS) : undefined;
    // A guest that the node has failed is neither blamed on its image nor shared.
    const output = await inSpan('warm up', () => warmUp(machine, bootable.image)).finally(() =>
      machine.diskErrors.requireNone(),
    );
    await settled;
    const snapshot = await capture(machine, {
      id: randomId(),
      origin: { kind: 'boot', key },
      final: true,
      keep: ({ manifest }) => Promise.resolve(machine.host.layers.hold(layersOf(manifest))),
    });
    return { ...snapshot, output };
  } finally {
    await machine.destroy();
  }
}
