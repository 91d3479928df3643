import { parseUsd, type Picodollars, type RateCard, type Shape } from '@offshoot/contracts';

const HOUR_MS = 3_600_000n;
const GIB = 2n ** 30n;
const MONTH_MS = 730n * HOUR_MS;

/** From `fromMs`, up to but not including `toMs`. */
export interface Span {
  fromMs: number;
  toMs: number;
}

interface Prices extends Span {
  vcpuHour: Picodollars;
  memoryGibHour: Picodollars;
  storageGibMonth: Picodollars;
  sizes: (Shape & { hour: Picodollars })[];
}

/** Prices time by the card that was in force at each moment. */
export class Tariff {
  private readonly prices: Prices[];

  constructor(cards: RateCard[]) {
    const starts = cards.map(({ from }, at) => (at === 0 ? -Infinity : Date.parse(from)));
    this.prices = cards.map((card, at) => ({
      fromMs: starts[at] ?? 0,
      toMs: starts[at + 1] ?? Infinity,
      vcpuHour: parseUsd(card.vcpuHourUsd),
      memoryGibHour: parseUsd(card.memoryGibHourUsd),
      storageGibMonth: parseUsd(card.storageGibMonthUsd),
      sizes: card.sizes.map(({ hourUsd, ...shape }) => ({ ...shape, hour: parseUsd(hourUsd) })),
    }));
  }

  /** The cost of `part` of a run that began at `startMs`. */
  compute({ vcpus, memoryMib }: Shape, startMs: number, part: Span): Picodollars {
    return this.accrue(startMs, part, 1024n * HOUR_MS, (prices) => {
      const listed = prices.sizes.find((of) => of.vcpus === vcpus && of.memoryMib === memoryMib);
      if (listed) return 1024n * listed.hour;
      return 1024n * BigInt(vcpus) * prices.vcpuHour + BigInt(memoryMib) * prices.memoryGibHour;
    });
  }

  /** The cost of `part` of the time since `startMs` for which `bytes` have been stored. */
  storage(bytes: number, startMs: number, part: Span): Picodollars {
    const rate = (prices: Prices) => BigInt(bytes) * prices.storageGibMonth;
    return this.accrue(startMs, part, GIB * MONTH_MS, rate);
  }

  /**
   * What had accrued by the part's end, less what had by its start, each rounded down. So the parts
   * of a run add up to the whole, wherever a report cuts it.
   */
  private accrue(startMs: number, part: Span, per: bigint, rate: (prices: Prices) => bigint) {
    let cost = 0n;
    for (const prices of this.prices) {
      const [fromMs, toMs] = [
        Math.max(part.fromMs, prices.fromMs),
        Math.min(part.toMs, prices.toMs),
      ];
      if (fromMs >= toMs) continue;
      const by = (ms: number) => (rate(prices) * BigInt(ms - startMs)) / per;
      cost += by(toMs) - by(fromMs);
    }
    return cost;
  }
}
