import { setTimeout as sleep } from 'node:timers/promises';
import { layersOf, randomId, type Bootable, type Image } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import { capture } from '../machine/capture';
import type { Machine } from '../machine/machine';
import type { Snapshot } from '../storage/device-state';
import type { Errands } from './errands';
import { warmUp } from './warm-up';

/** The kernel reports its free pages two seconds after boot. Left undone, every clone does it. */
const SETTLE_MS = 2500;

export interface FirstBoot extends Snapshot {
  /** What its start command wrote. */
  output: string;
  /** The digest of its image's top layer. */
  imageTop?: string;
  /** Set if it was taken before any warm-up, because a create was waiting. */
  unwarmed?: Image;
}

async function warm(machine: Machine, image: Image, settle: boolean): Promise<string> {
  const settled = settle ? sleep(SETTLE_MS) : undefined;
  // A guest that the node has failed is neither blamed on its image nor shared.
  const output = await inSpan('warm up', () => warmUp(machine, image)).finally(() =>
    machine.diskErrors.requireNone(),
  );
  await settled;
  return output;
}

/** The caller then holds the layers. They are not synced: a crash costs only another boot. */
function captureBoot(machine: Machine, origin: Snapshot['manifest']['origin']): Promise<Snapshot> {
  return capture(machine, {
    id: randomId(),
    origin,
    final: true,
    keep: ({ manifest }) => Promise.resolve(machine.host.layers.hold(layersOf(manifest))),
  });
}

/** Boots an image and captures it. `unhurried` says that no create is waiting. */
export async function firstBoot(
  errands: Errands,
  bootable: Bootable,
  { key, unhurried }: { key: string; unhurried: boolean },
): Promise<FirstBoot> {
  const { image } = bootable;
  const hasty = !unhurried && !image.start && !image.ready && image.warmUp.length === 0;
  const machine = await errands.boot(bootable);
  try {
    if (hasty) await machine.diskErrors.requireNone();
    const output = hasty ? '' : await warm(machine, image, unhurried);
    const snapshot = await captureBoot(machine, { kind: 'boot', key });
    return {
      ...snapshot,
      output,
      imageTop: image.layers.at(-1)?.digest,
      unwarmed: hasty ? image : undefined,
    };
  } finally {
    await machine.destroy();
  }
}

/** Runs `work` on the snapshot, after the warm-up that a hasty first boot left out. */
export async function onceWarm<T>(
  errands: Errands,
  first: FirstBoot,
  work: (snapshot: Snapshot) => Promise<T>,
): Promise<T> {
  const { unwarmed, manifest } = first;
  if (!unwarmed) return work(first);
  const machine = await errands.restore(first);
  const warmed = await warm(machine, unwarmed, true)
    .then(() => captureBoot(machine, manifest.origin))
    .finally(() => machine.destroy());
  return work(warmed).finally(() => machine.host.layers.release(layersOf(warmed.manifest)));
}
