import fc from 'fast-check';
import { expect, test } from 'vitest';
import { CHUNK_BYTES } from '@offshoot/block-client';
import type { BlobRange } from '@offshoot/contracts';
import { packOrder } from './startup';

const sizeBytes = 20 * CHUNK_BYTES + 5;
const range = fc
  .tuple(fc.constantFrom('a', 'b'), fc.nat(20), fc.integer({ min: 1, max: 6 }))
  .map(([digest, first, chunks]) => {
    const offset = first * CHUNK_BYTES;
    return {
      digest,
      sizeBytes,
      offset,
      length: Math.min(chunks * CHUNK_BYTES, sizeBytes - offset),
    };
  });
const chunksOf = (ranges: BlobRange[]) =>
  ranges.flatMap(({ digest, offset, length }) =>
    Array.from(
      { length: Math.ceil(length / CHUNK_BYTES) },
      (_, n) => `${digest} ${offset / CHUNK_BYTES + n}`,
    ),
  );

test('a pack holds each chunk once, in order of first need, up to its limit', () => {
  fc.assert(
    fc.property(fc.array(range), (ranges) => {
      const packed = packOrder(ranges);
      expect(chunksOf(packed)).toEqual([...new Set(chunksOf(ranges))]);
      expect(packed.filter(({ offset, length }) => offset + length > sizeBytes)).toEqual([]);
      const cut = packOrder(ranges, 3 * CHUNK_BYTES);
      expect(cut.reduce((sum, { length }) => sum + length, 0)).toBeLessThanOrEqual(3 * CHUNK_BYTES);
    }),
    { seed: 1 },
  );
});
