import type { Shape } from '@offshoot/contracts';
import { repeat, type Repeating } from '@offshoot/service';
import { inSpan, type Logger } from '@offshoot/telemetry';
import type { Purpose, Vm, VmmDriver } from '@offshoot/vmm';

const SHAPES_KEPT = 2;
const CHECK_MS = 1000;
/** How long a burst of starts keeps its shelf large. */
const BURST_KEPT_MS = 300_000;

/** For each shape: `least` always, and up to `most` after a burst of that many starts at once. */
export interface PoolSizes {
  least: number;
  most: number;
}

/** An empty VMM takes memory, so a small machine keeps fewer. */
export const poolSizes = (fixed: number | undefined, memoryTotalMib: number): PoolSizes => ({
  least: fixed ?? 8,
  most: fixed ?? Math.min(64, Math.floor(memoryTotalMib / 256)),
});

interface Shelf {
  shape: Shape;
  ready: Vm[];
  burst?: { starts: number; untilMs: number };
}

const burstOf = ({ burst }: Shelf) =>
  burst && performance.now() < burst.untilMs ? burst.starts : 0;

const same = (a: Shape, b: Shape) => a.vcpus === b.vcpus && a.memoryMib === b.memoryMib;

/** Empty VMM processes made ahead, so that a start does not wait for one. */
export class VmPool {
  /** Most recently used first. */
  private shelves: Shelf[];
  private busy = 0;
  private closed = false;
  private readonly refilling: Repeating;

  constructor(
    private readonly driver: Pick<VmmDriver, 'spawn'>,
    private readonly sizes: PoolSizes,
    firstShape: Shape,
    log: Logger,
    /** While this is false, no VMM is made ahead. */
    private readonly mayFill = () => true,
  ) {
    this.shelves = [{ shape: firstShape, ready: [] }];
    this.refilling = repeat('refilling the pool', CHECK_MS, log, () => this.refill());
  }

  /** The caller owns the VM. */
  take(shape: Shape, purpose: Purpose): Promise<Vm> {
    const shelf = this.shelves.find((each) => same(each.shape, shape)) ?? { shape, ready: [] };
    this.shelves = [shelf, ...this.shelves.filter((each) => each !== shelf)];
    if (this.busy >= burstOf(shelf)) {
      shelf.burst = { starts: this.busy, untilMs: performance.now() + BURST_KEPT_MS };
    }
    const vm = purpose === 'restore' ? shelf.ready.shift() : undefined;
    return inSpan('take VMM', async () => vm ?? this.driver.spawn(shape, purpose), {
      attributes: { 'offshoot.pool.hit': vm !== undefined },
    });
  }

  /** Holds off refilling during `work`, since a spawn takes CPU from a start that somebody awaits. */
  async quietly<T>(work: () => Promise<T>): Promise<T> {
    this.busy++;
    try {
      return await work();
    } finally {
      this.busy--;
      setTimeout(() => this.refilling.soon(), 20).unref();
    }
  }

  fillSoon(): void {
    this.refilling.soon();
  }

  async close(): Promise<void> {
    this.closed = true;
    await this.refilling.stop();
    await this.empty(this.shelves);
  }

  private sizeOf(shelf: Shelf): number {
    return Math.max(this.sizes.least, Math.min(burstOf(shelf), this.sizes.most));
  }

  private async refill(): Promise<void> {
    await this.empty(this.shelves.splice(SHAPES_KEPT));
    await this.empty(this.shelves, (shelf) => this.sizeOf(shelf));
    while (this.busy === 0 && !this.closed && this.mayFill()) {
      const shelf = this.shelves
        .slice(0, SHAPES_KEPT)
        .find((each) => each.ready.length < this.sizeOf(each));
      if (!shelf) return;
      const vm = await this.driver.spawn(shelf.shape);
      shelf.ready.push(vm);
      void vm.exited.then(() => {
        if (!shelf.ready.includes(vm)) return;
        shelf.ready = shelf.ready.filter((each) => each !== vm);
        // What cannot be removed now is reclaimed at the next start.
        vm.destroy().catch(() => undefined);
      });
    }
  }

  private async empty(shelves: Shelf[], kept: (shelf: Shelf) => number = () => 0): Promise<void> {
    const surplus = shelves.flatMap((shelf) => shelf.ready.splice(kept(shelf)));
    await Promise.all(surplus.map((vm) => vm.destroy()));
  }
}
