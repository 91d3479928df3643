import { expect, test } from 'vitest';
import { ancestry, layOut, passingLanes } from './lineage';

const sandbox = (id, parentId = null, parentStep = null): any => ({
  id,
  parentId,
  parentStep,
  createdAt: id,
});
const steps = (...parents): any[] => parents.map((parent, number) => ({ number, parent }));
const drawn = (lines) => lines.map(({ key, lane }) => '|'.repeat(lane) + key.trim());

test('forks and abandoned branches stand out, and the last successor goes straight on', () => {
  const all = [sandbox('a'), sandbox('b', 'a', 1), sandbox('c', 'b', 7), sandbox('other')];
  const lines = layOut(all[0], all, new Map([['a', steps(null, 0, 1, 1)]]));
  expect(drawn(lines)).toEqual(['a', 'a 0', 'a 1', '|b', '||c', '|a 2', 'a 3']);
  expect(passingLanes(lines)).toEqual([[], [], [], [0], [0], [0], []]);
  const find = (id) => all.find((each) => each.id === id);
  expect(ancestry(all[2], find).map(({ id }) => id)).toEqual(['c', 'b', 'a']);
});

test('a long history whose first steps are forgotten is laid out whole', () => {
  const history = steps(...Array.from({ length: 10_000 }, (_, n) => n - 1)).slice(5);
  const lines = layOut(sandbox('a'), [sandbox('a')], new Map([['a', history]]));
  expect([lines.length, Math.max(...lines.map(({ lane }) => lane))]).toEqual([9996, 0]);
});
