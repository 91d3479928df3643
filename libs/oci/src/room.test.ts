import { statfs } from 'node:fs/promises';
import { Readable } from 'node:stream';
import { expect, test, vi } from 'vitest';
import { whileRoom } from './room';

vi.mock('node:fs/promises', () => ({ statfs: vi.fn() }));

const MIB = 2 ** 20;

test.each([
  [100_000, 1024],
  [2000, 100],
])('writing to a disk of %i MiB stops near its reserve of %i', async (blocks, reserveMib) => {
  let bavail = reserveMib + 50;
  vi.mocked(statfs).mockImplementation(async () => ({ bavail, blocks, bsize: MIB }) as any);
  const write = async () => {
    const chunks = Readable.from(Array(100).fill(Buffer.alloc(MIB)));
    for await (const chunk of whileRoom('dir', chunks)) bavail -= chunk.length / MIB;
  };
  await expect(write()).rejects.toMatchObject({ code: 'no_space' });
  expect(Math.abs(bavail - reserveMib)).toBeLessThanOrEqual(8);
});
