import { SLOTS } from '../cluster/cluster';
import type { Random } from '../random';

const GAP_MS = [200, 8000] as const;

export interface Planned {
  name: string;
  slot: number;
  /** The wait before it. */
  gapMs: number;
  random: Random;
}

/** Deals the kinds like a deck of cards, so that each comes once before any comes again. */
export function planFaults(random: Random, kinds: string[], count: number): Planned[] {
  const deck: string[] = [];
  while (deck.length < count) deck.push(...random.shuffled(kinds));
  return deck.slice(0, count).map((name, index) => ({
    name,
    slot: random.between(1, SLOTS.length),
    gapMs: random.between(...GAP_MS),
    random: random.split(index),
  }));
}
