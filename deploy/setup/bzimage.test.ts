import fc from 'fast-check';
import { expect, test } from 'vitest';
import { kernelPayload } from './bzimage';

const ZSTD = Buffer.from('28b52ffd0102', 'hex');

function fakeBzImage() {
  const image = Buffer.alloc(2048);
  image.writeUInt8(1, 0x1f1);
  image.write('HdrS', 0x202);
  image.writeUInt32LE(16, 0x248);
  image.writeUInt32LE(ZSTD.length + 4, 0x24c);
  ZSTD.copy(image, 1024 + 16);
  return image;
}

test('the payload comes without the size that follows it', () => {
  expect(kernelPayload(fakeBzImage())).toEqual({ compression: 'zstd', data: ZSTD });
});

test('a damaged image gives a payload or an error of ours', () => {
  const edit = fc.tuple(fc.integer({ min: 0x1f1, max: 0x24f }), fc.nat(255));
  const property = fc.property(fc.array(edit), fc.nat(2048), (edits, length) => {
    const image = fakeBzImage();
    for (const [offset, byte] of edits) image[offset] = byte;
    let outcome;
    try {
      outcome = kernelPayload(image.subarray(0, length)).compression;
    } catch (error) {
      outcome = (error as Error).message;
    }
    expect(outcome).toMatch(/^(zstd$|the kernel)/);
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});
