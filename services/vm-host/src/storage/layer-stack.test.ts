import { expect, test } from 'vitest';
import { COMPACT_ABOVE, mergeStart } from './layer-stack';

const layer = (fileBytes: number) => ({ id: '', fileBytes });

test('a merge spares the template’s layer and large old ones', () => {
  const small = Array(14).fill(1);
  expect(mergeStart([1, 1, 1, ...small].map(layer))).toBe(1);
  expect(mergeStart([900, 500, 100, ...small].map(layer))).toBe(3);
});

test('10,000 captures keep a stack shallow, and rewrite each byte a few times', () => {
  const stack = [layer(1000)];
  let rewritten = 0;
  for (let capture = 0; capture < 10_000; capture++) {
    if (stack.push(layer(1)) <= COMPACT_ABOVE) continue;
    const merged = stack
      .splice(mergeStart(stack))
      .reduce((sum, { fileBytes }) => sum + fileBytes, 0);
    rewritten += merged;
    expect(stack.push(layer(merged))).toBeLessThanOrEqual(COMPACT_ABOVE / 2);
  }
  expect(rewritten / 10_000).toBeLessThan(15);
});
