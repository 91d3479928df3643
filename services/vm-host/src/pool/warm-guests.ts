import { layersOf } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import { ERRAND } from '../boot/errands';
import { rehearse } from '../boot/warm-up';
import type { Terms } from '../machine/confinement';
import type { Host } from '../machine/host';
import type { Machine } from '../machine/machine';
import { defaultsOf, restore, type Clone } from '../machine/restore';
import type { Snapshot } from '../storage/device-state';
import { noteTaken } from './measures';
import type { Item, Rack, Recipe } from './rack';
import { KINDS_KEPT } from './sizes';

interface Warm extends Item {
  machine: Machine;
}

/**
 * Guests that run already, with their programs frozen. They come only from boot snapshots: a user's
 * own snapshot has programs whose timers must not run down while they wait.
 */
export class WarmGuests {
  readonly rack: Rack<Warm>;

  constructor(
    private readonly host: Host,
    most: () => number,
    /** Runs when a guest is warm. */
    private readonly onReady: (machine: Machine) => Promise<void>,
  ) {
    this.rack = host.pool.addRack({ shelves: KINDS_KEPT, most });
    host.memoryExports.onForgotten((_serial, key) => this.rack.retire((kind) => kind === key));
  }

  /** A sandbox's guest that has answered, if one was ready. */
  async take(snapshot: Snapshot, clone: Clone, terms: Terms): Promise<Machine | undefined> {
    const { host, rack } = this;
    const { manifest } = snapshot;
    if (manifest.origin.kind !== 'boot' || clone.stopProcesses) return undefined;
    const kind = host.memoryExports.keyOf(manifest);
    rack.note(kind, 1, () => this.recipeOf(snapshot));
    const machine = rack.take(kind)?.machine;
    if (!machine) return undefined;
    try {
      await inSpan('take warm guest', async () => {
        await machine.assign(defaultsOf(manifest, clone), terms);
        noteTaken('warm');
      });
      return machine;
    } catch (err) {
      host.log.warn({ err }, 'a warm guest failed, so another is restored');
      await machine.destroy();
      return undefined;
    }
  }

  private recipeOf(snapshot: Snapshot): Recipe<Warm> {
    const { host, onReady } = this;
    const layers = layersOf(snapshot.manifest);
    host.layers.hold(layers);
    return {
      close: () => host.layers.release(layers),
      async make() {
        const machine = await restore(host, snapshot, ERRAND);
        try {
          await rehearse(machine);
          await machine.guest.call('freeze', {});
          await machine.diskErrors.requireNone();
          await onReady(machine);
        } catch (error) {
          await machine.destroy();
          throw error;
        }
        return { machine, exited: machine.vm.exited, destroy: () => machine.destroy() };
      },
    };
  }
}
