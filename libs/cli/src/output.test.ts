import fc from 'fast-check';
import { expect, it } from 'vitest';
import { printable, table, toJson } from './output';

it('keeps escapes, line breaks and reordering out of a table', () => {
  expect(
    table([
      ['A', 'B'],
      ['\x1b[2J\n', null],
      ['\x9b\u202e', 'é'],
    ]),
  ).toEqual(['A                B', '\\u001b[2J\\u000a  -', '\\u009b\\u202e     é']);
});

it('prints any text as JSON that is harmless and means the same', () => {
  const text = fc.string({ unit: fc.nat(0x2100).map((code) => String.fromCharCode(code)) });
  const property = fc.property(text, (value) => {
    expect(JSON.parse(toJson({ value }))).toEqual({ value });
    expect(toJson(value)).not.toMatch(/\p{Cc}/u);
    expect(printable(value)).not.toMatch(/\p{Cc}/u);
  });
  fc.assert(property, { seed: 1, numRuns: 1000 });
});
