import { expect, test } from 'vitest';
import * as z from 'zod';
import { parseJson } from './json';

const parse = (text: string) => parseJson(Buffer.from(text), z.unknown(), 'it');

test('too many values, or too deep, are refused before they are checked', () => {
  expect(() => parse(`[${'1,'.repeat(4_000_000)}1]`)).toThrow('it holds more than 50000 JSON');
  expect(() => parse('['.repeat(65) + ']'.repeat(65))).toThrow('it is nested more than 64 deep');
  expect(parse('['.repeat(64) + ']'.repeat(64))).toHaveLength(1);
});

test('what is inside a string does not count', () => {
  const value = ['\\', '"[{,'.repeat(100_000)];
  expect(parse(JSON.stringify(value))).toEqual(value);
});
