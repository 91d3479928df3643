import type { BlockExport } from '@offshoot/block-client';
import type { Vm } from '@offshoot/vmm';
import type { Host } from '../machine/host';
import type { MachineSpec } from '../machine/machine';
import { Undo } from '../machine/undo';
import { Bank } from './bank';
import type { Item, Rack, Recipe } from './rack';
import { KINDS_KEPT } from './sizes';
import { kindOf } from './vm-pool';

type Parts = Pick<Host, 'blockd' | 'memoryExports' | 'pool'>;
type Sizes = Pick<MachineSpec, 'shape' | 'diskBytes'>;

/** A VMM whose machine is built, on a vacant disk. It lacks only a snapshot. */
export interface Berth extends Item {
  vm: Vm;
  disk: BlockExport;
  bank: Bank;
}

/**
 * Machines built ahead. Each maps its memory export for good, and guests of one snapshot must map the
 * same one. So there are three kinds: on a template's export; on a vacant one of their own, for a
 * resume; and a batch on one vacant export, for the children of a fork.
 */
export class Berths {
  readonly rack: Rack<Berth>;

  constructor(
    private readonly parts: Parts,
    most: () => number,
  ) {
    const allowed = () => (parts.blockd.hasVacancies ? most() : 0);
    this.rack = parts.pool.addRack({ shelves: KINDS_KEPT, most: allowed });
    parts.memoryExports.onForgotten((serial) => {
      this.rack.retire((kind) => kind.startsWith(`${serial} `));
    });
  }

  /** `together` guests are starting from this snapshot, this one included. The caller owns the berth. */
  take(spec: MachineSpec, together: number): Berth | undefined {
    const { parts, rack } = this;
    const sizes = { shape: spec.shape, diskBytes: spec.diskBytes };
    const kind = (memory: unknown) => [memory, kindOf(sizes.shape), sizes.diskBytes].join(' ');
    const open = () => parts.memoryExports.serialOf(spec);
    if (open() !== undefined) {
      if (spec.fromTemplate && together === 1) {
        rack.note(kind(open()), 1, () => this.onOneBank(sizes, Bank.of(parts, spec)));
      }
      return rack.take(kind(open()));
    }

    const vacant = () => Bank.vacant(parts, sizes.shape.memoryMib);
    const wanted = kind(together === 1 ? 'single' : 'batch');
    const berth = rack.take(wanted);
    berth?.bank.bind(spec);
    if (together === 1) {
      rack.note(wanted, 1, () => ({ make: async () => this.build(sizes, await vacant()) }));
    } else {
      if (berth) rack.move(wanted, kind(open()));
      rack.note(wanted, together, () => this.onOneBank(sizes, vacant()));
    }
    return berth;
  }

  private onOneBank(sizes: Sizes, bank: Promise<Bank>): Recipe<Berth> {
    // `make` reports it.
    const opened = bank.catch(() => undefined);
    return {
      make: async () => this.build(sizes, (await bank).hold()),
      close: async () => (await opened)?.release(),
    };
  }

  /** Takes over the caller's hold on `bank`. */
  private async build({ shape, diskBytes }: Sizes, bank: Bank): Promise<Berth> {
    const { blockd, pool } = this.parts;
    const undo = new Undo();
    undo.add(() => bank.release());
    try {
      const disk = await blockd.openVacant('disk', diskBytes);
      undo.add(() => blockd.close(disk.id));
      const vm = await pool.driver.spawn(shape);
      undo.add(() => vm.destroy());
      await vm.build({ disk, memory: bank.served });
      return { vm, disk, bank, exited: vm.exited, destroy: () => undo.run() };
    } catch (error) {
      await undo.run();
      throw error;
    }
  }
}
