import { layerOf, type Bootable } from '@offshoot/contracts';
import { stopping } from '../failures';
import type { Host } from '../machine/host';
import { newIdentity } from '../machine/identity';
import { Machine } from '../machine/machine';
import { booting, restore } from '../machine/restore';
import { startMachine } from '../machine/start';
import type { Snapshot } from '../storage/device-state';

/** The identity of a guest that is no sandbox. */
export const ERRAND = { sandboxId: 'template', env: {} };

/** Guests that are not sandboxes: they boot an image, run a build, or try a snapshot. */
export class Errands {
  private readonly machines = new Set<Machine>();
  private readonly starts = new Set<Promise<unknown>>();
  private closed = false;

  constructor(private readonly host: Host) {}

  /** The caller destroys the machine. */
  boot({ image, shape, diskBytes }: Bootable): Promise<Machine> {
    const { kernel } = this.host.assets;
    const { defaults } = image;
    const spec = {
      shape,
      diskBytes,
      defaults,
      kernel: kernel.version,
      disk: image.layers.map(layerOf),
      memory: [],
      parentId: null,
      fromTemplate: false,
    };
    return this.track(() =>
      startMachine(this.host, spec, booting(this.host.assets), {
        identity: newIdentity(ERRAND.sandboxId, defaults),
      }),
    );
  }

  restore(snapshot: Snapshot): Promise<Machine> {
    return this.track(() => restore(this.host, snapshot, ERRAND));
  }

  /** Ends them all, and starts no more. */
  async close(): Promise<void> {
    this.closed = true;
    await Promise.allSettled([...this.starts, ...[...this.machines].map((each) => each.destroy())]);
  }

  private track(start: () => Promise<Machine>): Promise<Machine> {
    const started = (async () => {
      if (this.closed) throw stopping();
      const machine = await start();
      if (this.closed) {
        await machine.destroy();
        throw stopping();
      }
      this.machines.add(machine);
      void machine.vm.exited.then(() => this.machines.delete(machine));
      return machine;
    })().finally(() => this.starts.delete(started));
    this.starts.add(started);
    return started;
  }
}
