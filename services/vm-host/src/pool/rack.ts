import { Demand } from './demand';

/** A shelf that was drawn on this recently is left as it is: more of a burst may be coming. */
const SETTLE_MS = 5000;
/** Unless it is bare, a shelf is restocked only after this, so that the taker's first command goes first. */
export const RESTOCK_MS = 200;

export interface Item {
  readonly exited: Promise<unknown>;
  destroy(): Promise<void>;
}

export interface Recipe<T> {
  make(): Promise<T>;
  /** Comes once, when no more will be made. */
  close?(): Promise<void> | void;
}

interface Shelf<T> {
  demand: Demand;
  recipe?: Recipe<T>;
  ready: T[];
  takenMs: number;
}

export interface RackSizes {
  /** Kinds of item. Those used longest ago go first. */
  shelves: number;
  /** Items of all kinds together. */
  most(): number;
  /** Items of each kind. Without it, that follows demand. */
  each?: number;
}

const bare = <T>(demand = new Demand()): Shelf<T> => ({ demand, ready: [], takenMs: -Infinity });

/** Things made ahead, on a shelf for each kind. `shed` and `stockOne` must not run at once. */
export class Rack<T extends Item> {
  /** Least recently used first. */
  private readonly shelves = new Map<string, Shelf<T>>();
  private readonly retired: Shelf<T>[] = [];

  constructor(private readonly sizes: RackSizes) {}

  get size(): number {
    return [...this.shelves.values()].reduce((sum, { ready }) => sum + ready.length, 0);
  }

  /** The caller owns the item. */
  take(kind: string): T | undefined {
    const shelf = this.shelves.get(kind);
    if (shelf) shelf.takenMs = performance.now();
    return shelf?.ready.shift();
  }

  /** Says that `count` of this kind were wanted. `open` is called now, if at all. */
  note(kind: string, count: number, open: () => Recipe<T>): void {
    const shelf = this.shelves.get(kind) ?? bare<T>();
    this.put(kind, shelf);
    shelf.demand.note(count);
    if (!shelf.recipe && this.wantedOf(shelf) > 0 && this.sizes.most() > 0) shelf.recipe = open();
  }

  /** The items of one kind, and any that is being made, have become another. Its demand stays. */
  move(from: string, to: string): void {
    const shelf = this.shelves.get(from);
    if (!shelf) return;
    this.shelves.set(from, bare(shelf.demand));
    shelf.demand = new Demand();
    this.put(to, shelf);
  }

  retire(isMeant: (kind: string) => boolean): void {
    for (const [kind, shelf] of this.shelves) {
      if (isMeant(kind) && this.shelves.delete(kind)) this.retired.push(shelf);
    }
  }

  /** Ends what is no longer wanted. */
  async shed(): Promise<void> {
    const isSettled = ({ takenMs }: Shelf<T>) => performance.now() - takenMs > SETTLE_MS;
    const cuts = [
      ...this.retired.splice(0).map((shelf) => ({ shelf, size: 0 })),
      ...this.plan().filter(({ shelf }) => isSettled(shelf)),
    ];
    const cut = async ({ shelf, size }: (typeof cuts)[number]) => {
      const { recipe } = shelf;
      if (size === 0) shelf.recipe = undefined;
      await Promise.all(shelf.ready.splice(size).map((item) => item.destroy())).finally(
        () => size === 0 && recipe?.close?.(),
      );
    };
    await Promise.all(cuts.map(cut));
  }

  /** Makes one item, or returns false if none is lacking. A kind that fails is given up. */
  async stockOne(): Promise<boolean> {
    const plan = this.plan();
    const isLacking = ({ shelf, size }: (typeof plan)[number]) =>
      shelf.recipe !== undefined && shelf.ready.length < size;
    for (const each of plan) if (!isLacking(each)) each.shelf.demand.repay(Infinity);
    const isDue = ({ ready, takenMs }: Shelf<T>) =>
      ready.length === 0 || performance.now() - takenMs >= RESTOCK_MS;
    const shelf = plan.find((each) => isLacking(each) && isDue(each.shelf))?.shelf;
    if (!shelf?.recipe) return false;
    const item = await shelf.recipe.make().catch((error: unknown) => {
      if (this.sizes.each === undefined) this.retire((kind) => this.shelves.get(kind) === shelf);
      throw error;
    });
    shelf.demand.repay(1);
    shelf.ready.push(item);
    void item.exited.then(() => {
      if (!shelf.ready.includes(item)) return;
      shelf.ready = shelf.ready.filter((each) => each !== item);
      // What cannot be removed now is reclaimed at the next start.
      item.destroy().catch(() => undefined);
    });
    return true;
  }

  private put(kind: string, shelf: Shelf<T>): void {
    if (this.shelves.get(kind) === shelf) this.shelves.delete(kind);
    else this.retire((each) => each === kind);
    this.shelves.set(kind, shelf);
    const [oldest] = this.shelves.keys();
    if (this.shelves.size > this.sizes.shelves) this.retire((each) => each === oldest);
  }

  private wantedOf({ demand }: Shelf<T>): number {
    return this.sizes.each ?? demand.wanted;
  }

  /** The size that each shelf should have. Those used last have the first claim. */
  private plan(): { shelf: Shelf<T>; size: number }[] {
    let room = this.sizes.most();
    return [...this.shelves.values()].reverse().map((shelf) => {
      const size = Math.min(this.wantedOf(shelf), room);
      room -= size;
      return { shelf, size };
    });
  }
}
