import { createHash } from 'node:crypto';

/** A seeded stream of choices. */
export class Random {
  private drawn = 0;

  constructor(private readonly seed: string) {}

  /** A stream of its own, so that what one task draws does not depend on the timing of others. */
  split(name: string | number): Random {
    return new Random(`${this.seed}/${name}`);
  }

  bytes(length: number): Buffer {
    return createHash('shake128', { outputLength: length })
      .update(`${this.seed}#${this.drawn++}`)
      .digest();
  }

  /** Both ends are included. */
  between(least: number, most: number): number {
    return least + (this.bytes(6).readUIntBE(0, 6) % (most - least + 1));
  }

  chance(probability: number): boolean {
    return this.between(0, 999_999) < probability * 1_000_000;
  }

  pick<T>(choices: readonly T[]): T | undefined {
    return choices.length === 0 ? undefined : choices[this.between(0, choices.length - 1)];
  }

  weighted<Name extends string>(weights: Record<Name, number>): Name {
    const names = Object.keys(weights) as Name[];
    return this.pick(names.flatMap((name) => Array<Name>(weights[name]).fill(name))) as Name;
  }

  shuffled<T>(items: readonly T[]): T[] {
    return items
      .map((item) => ({ item, rank: this.between(0, 2 ** 40) }))
      .sort((a, b) => a.rank - b.rank)
      .map(({ item }) => item);
  }
}
