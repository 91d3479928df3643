import { OffshootError, type BlobRef, type LayerRef } from '@offshoot/contracts';
import { Tool, ToolFailure } from '../guest/tool';
import type { Machine } from '../machine/machine';

/** Mostly for writing out what the step left in the guest's cache. */
const SETTLE_MS = 10 * 60_000;

async function settle(machine: Machine): Promise<void> {
  const timeoutMs = Math.round(SETTLE_MS * machine.host.timeoutScale);
  try {
    await (await Tool.start(machine.guest, ['settle'], timeoutMs)).succeeded();
  } catch (error) {
    if (!(error instanceof ToolFailure)) throw error;
    await machine.diskErrors.requireNone();
    throw new OffshootError('internal', `the step's files could not be saved: ${error.message}`);
  }
}

/** Ends a step, and stores the layers that it wrote. The guest goes on, on top of them. */
export async function commit(
  machine: Machine,
  publish: (layer: LayerRef) => Promise<BlobRef>,
): Promise<BlobRef[]> {
  const { disk, host } = machine;
  await settle(machine);
  await disk.prepare();
  const below = disk.stack.refs.length;
  // The guest is not stopped, but it has synced and none of its programs is left to write.
  await disk.seal();
  const added = (await disk.finish()).slice(below);
  // A step that missed some of its input must not be cached, even if it exited with 0.
  await machine.diskErrors.requireNone();
  host.layers.hold(added);
  try {
    const blobs = [];
    for (const layer of added) blobs.push(await publish(layer));
    return blobs;
  } finally {
    host.layers.release(added);
  }
}
