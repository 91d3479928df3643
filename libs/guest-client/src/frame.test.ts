import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { encodeFrame, FrameDecoder, MAX_PAYLOAD_BYTES } from './frame';

const NONE = Buffer.alloc(0);
const awkward = fc
  .array(fc.constantFrom(0xc0, 0xc1, 0xe0, 0xe1, 0, 0, 1, 0x61), { maxLength: 200, size: 'max' })
  .map((bytes) => Buffer.from(bytes));

function decode(wire: Buffer, chunkBytes: number) {
  const decoder = new FrameDecoder();
  const frames = [];
  for (let at = 0; at < wire.length; at += chunkBytes) {
    frames.push(...decoder.push(wire.subarray(at, at + chunkBytes)));
  }
  return frames;
}

describe('frames', () => {
  it('match the documented bytes', () => {
    const wire = encodeFrame(Buffer.from('{}'), Buffer.from('c061c1', 'hex'));
    expect(wire.toString('hex')).toBe('c002000000030000007b7dc1e061c1e1c0');
  });

  it('lose only the frame that is cut', () => {
    const next = { header: Buffer.from('next'), payload: Buffer.from('c0c1', 'hex') };
    // The payload imitates a whole frame, as a user's file might.
    const cut = encodeFrame(Buffer.from('c0c1', 'hex'), Buffer.from('01000000000000007b', 'hex'));
    for (let at = 1; at < cut.length - 1; at++) {
      for (const fragment of [cut.subarray(0, at), cut.subarray(at)]) {
        const wire = Buffer.concat([fragment, encodeFrame(next.header, next.payload)]);
        expect(decode(wire, 3)).toEqual([next]);
      }
    }
  });

  it('are dropped when too large', () => {
    const sizes = [MAX_PAYLOAD_BYTES + 1, 5 * MAX_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES];
    const wire = Buffer.concat(sizes.map((size) => encodeFrame(NONE, Buffer.alloc(size))));
    expect(decode(wire, 65_536).map(({ payload }) => payload.length)).toEqual([MAX_PAYLOAD_BYTES]);
  });

  it('survive any noise before them, in any chunks', () => {
    const chunkBytes = fc.integer({ min: 1, max: 50 });
    fc.assert(
      fc.property(awkward, awkward, awkward, chunkBytes, (noise, header, payload, chunkBytes) => {
        const wire = Buffer.concat([noise, encodeFrame(header, payload)]);
        expect(decode(wire, chunkBytes).at(-1)).toEqual({ header, payload });
      }),
      { seed: 1, numRuns: 500 },
    );
  });
});
