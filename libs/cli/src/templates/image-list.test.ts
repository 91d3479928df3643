import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { batchesOf, parseImageList } from './image-list';

const clean = '# für die Tests\npython:3.12\n\n  r.test/a:1   # why\npython:3.12\noci:./my dir#2\n';
const utf16 = Buffer.from(`\uFEFF${clean.replaceAll('\n', '\r\n')}`, 'utf16le');

describe('parseImageList', () => {
  it.each([
    ['UTF-8', Buffer.from(clean)],
    ['a byte order mark and CRLF', Buffer.from(`\uFEFF${clean.replaceAll('\n', '\r\n')}`)],
    ['CR alone, and none at the end', Buffer.from(clean.trim().replaceAll('\n', '\r'))],
    ['two such files joined', Buffer.from(`\uFEFF${clean}\uFEFF${clean}`)],
    ['tabs and no-break spaces', Buffer.from(clean.replaceAll('\n', '\t\u00a0\n'))],
    ['Latin-1 in a comment', Buffer.from(clean, 'latin1')],
    ['UTF-16LE', utf16],
    ['UTF-16BE', Buffer.from(utf16).swap16()],
  ])('reads %s', (_form, bytes) => {
    expect(parseImageList(bytes)).toEqual(['python:3.12', 'r.test/a:1', 'oci:./my dir#2']);
  });

  it('refuses a list of nothing, and one that is not text', () => {
    expect(() => parseImageList(Buffer.from('# none\n\n'))).toThrow('names none');
    expect(() => parseImageList(utf16.subarray(2))).toThrow('byte order mark');
  });

  it('gives distinct, trimmed lines or a known error for any bytes', () => {
    const bytes = fc.array(fc.constantFrom(0xff, 0xfe, 0xd8, 0, 9, 10, 13, 32, 35, 97, 98), {
      maxLength: 24,
    });
    const check = (given) => {
      let images;
      try {
        images = parseImageList(Buffer.from(given));
      } catch (error) {
        return /names none|byte order mark/.test(error.message);
      }
      return (
        new Set(images).size === images.length &&
        images.every((each) => /^[^\s#]([^\r\n]*\S)?$/.test(each))
      );
    };
    fc.assert(fc.property(bytes, check), { seed: 1, numRuns: 2000 });
  });
});

describe('batchesOf', () => {
  const images = Array.from({ length: 25_000 }, (_, n) => `r.test/é:${n}`);

  it('splits by count', () => {
    expect(batchesOf(images, Infinity).map(({ length }) => length)).toEqual([10_000, 10_000, 5000]);
  });

  it('splits by size, and loses nothing', () => {
    const batches = batchesOf(images, 50_000);
    expect(batches.flat()).toEqual(images);
    for (const batch of batches)
      expect(Buffer.byteLength(JSON.stringify(batch))).toBeLessThanOrEqual(50_001);
  });
});
