import { expect, test } from 'vitest';
import { Random } from '../random';
import { FAULTS } from './kinds';
import { planFaults } from './plan';

const kinds = Object.keys(FAULTS);
const plan = (seed: string, count: number) =>
  planFaults(new Random(seed), kinds, count).map(({ name, slot, gapMs }) => ({
    name,
    slot,
    gapMs,
  }));

test('the seed decides the plan', () => {
  expect(plan('7', 200)).toEqual(plan('7', 200));
  expect(plan('7', 200)).not.toEqual(plan('8', 200));
});

test('each kind comes once before any comes again', () => {
  const names = plan('7', 200).map(({ name }) => name);
  expect(names.slice(0, kinds.length).sort()).toEqual(kinds.toSorted());
});
