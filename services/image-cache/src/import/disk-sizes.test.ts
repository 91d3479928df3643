import { expect, test } from 'vitest';
import { planDisk } from './disk-sizes';

test.each([
  [undefined, 2, 8192, false],
  [undefined, 3, 32_768, true],
  [undefined, 9, 32_768, false],
  [8192, 3, 8192, false],
  [20_000, 1, 20_000, true],
  [20_000, 9, 20_000, false],
])('a disk of %s MiB, for layers of %i GiB', (askedMib, storedGib, diskMib, tryUsual) => {
  expect(planDisk(askedMib, storedGib * 2 ** 30)).toEqual({ diskMib, tryUsual });
});
