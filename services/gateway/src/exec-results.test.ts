import { expect, test } from 'vitest';
import { headOf } from './exec-results';

test("a step's text is cut to its size in JSON, and never within a character", () => {
  const text = 'a"é\u0001😀b';
  const heads = Array.from({ length: 18 }, (_, maxBytes) => headOf(text, maxBytes));
  expect([...new Set(heads)]).toEqual(['', 'a', 'a"', 'a"é', 'a"é\u0001', 'a"é\u0001😀', text]);
  for (const [maxBytes, head] of heads.entries()) {
    expect(Buffer.byteLength(JSON.stringify(head)) - 2).toBeLessThanOrEqual(maxBytes);
  }
});
