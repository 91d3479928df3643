import { availableParallelism } from 'node:os';
import type { Shape } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Purpose, Vm, VmmDriver } from '@offshoot/vmm';
import { noteTaken } from './measures';
import { Rack, RESTOCK_MS, type Item, type RackSizes } from './rack';

const SHAPES_KEPT = 2;
const CHECK_MS = 1000;
/** The reply to a start goes ahead of any refill. */
const REFILL_DELAY_MS = 20;
/** Nothing is made ahead while this many starts and captures want the processors. */
const BUSY = Math.max(1, availableParallelism() >> 1);

export const kindOf = ({ vcpus, memoryMib }: Shape) => `${vcpus} ${memoryMib}`;

/** Keeps empty VMM processes ready, so that a start does not wait for one, and stocks the other racks. */
export class VmPool {
  readonly empties: Rack<Vm>;
  private readonly racks: Rack<Item>[] = [];
  private busy = 0;
  private closed = false;
  private readonly refilling: Repeating;

  constructor(
    readonly driver: Pick<VmmDriver, 'spawn'>,
    size: number,
    firstShape: Shape,
    log: Logger,
    /** While this is false, nothing is made ahead. */
    private readonly mayFill = () => true,
  ) {
    this.empties = this.addRack({ shelves: SHAPES_KEPT, each: size, most: () => Infinity });
    this.want(firstShape);
    this.refilling = repeat('refilling the pool', CHECK_MS, log, () => this.refill());
  }

  addRack<T extends Item>(sizes: RackSizes): Rack<T> {
    const rack = new Rack<T>({ ...sizes, most: () => (this.closed ? 0 : sizes.most()) });
    this.racks.push(rack);
    return rack;
  }

  /** The caller owns the VM. */
  async take(shape: Shape, purpose: Purpose): Promise<Vm> {
    const vm = purpose === 'restore' ? this.empties.take(kindOf(shape)) : undefined;
    this.want(shape);
    noteTaken(vm ? 'empty' : 'none');
    return vm ?? this.driver.spawn(shape, purpose);
  }

  /** Holds off refilling during `work`, since that takes CPU from a start that somebody awaits. */
  async quietly<T>(work: () => Promise<T>): Promise<T> {
    this.busy++;
    try {
      return await work();
    } finally {
      this.busy--;
      for (const ms of [REFILL_DELAY_MS, RESTOCK_MS]) setTimeout(() => this.fillSoon(), ms).unref();
    }
  }

  fillSoon(): void {
    this.refilling.soon();
  }

  async close(): Promise<void> {
    this.closed = true;
    await this.refilling.stop();
    for (const rack of this.racks) rack.retire(() => true);
    await this.shed();
  }

  private want(shape: Shape): void {
    this.empties.note(kindOf(shape), 1, () => ({ make: () => this.driver.spawn(shape) }));
  }

  private async shed(): Promise<void> {
    await Promise.all(this.racks.map((rack) => rack.shed()));
  }

  /** The racks take turns, so that a long order of one does not keep the others bare. */
  private async refill(): Promise<void> {
    for (let isLacking = true; isLacking;) {
      isLacking = false;
      await this.shed();
      for (const rack of this.racks) {
        if (this.busy >= BUSY || this.closed || !this.mayFill()) return;
        if (await rack.stockOne()) isLacking = true;
      }
    }
  }
}
