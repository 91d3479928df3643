import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { gzipSync } from 'node:zlib';
import { expect, test } from 'vitest';
import { collect, digestOf, limited, verified } from './content';
import { decompress } from './decompress';

const plain = Buffer.concat([Buffer.from('text'), randomBytes(200_000), Buffer.alloc(800_000)]);
const zstd = (input: Buffer, ...flags: string[]) =>
  execFileSync('zstd', ['-c', ...flags], { input });
const packed = { gzip: gzipSync(plain), zstd: zstd(plain) };

/** The first pieces are single bytes, so that a magic number spans several. */
async function* pieces(bytes: Buffer) {
  for (let at = 0; at < bytes.length;) yield bytes.subarray(at, (at += at < 20 ? 1 : 30_000));
}
const unpack = (bytes: AsyncIterable<Uint8Array>) => collect(decompress(bytes, 'it'), 1e7, 'it');

test('tells formats by their bytes, and reads every frame', async () => {
  const skippable = Buffer.from('502a4d1802000000abcd', 'hex');
  const [a, b] = [plain.subarray(0, 99), plain.subarray(99)];
  for (const parts of [
    [plain],
    [gzipSync(a), gzipSync(b)],
    [packed.gzip, Buffer.alloc(99_000)],
    [skippable, zstd(a), zstd(b)],
  ]) {
    expect(digestOf(await unpack(pieces(Buffer.concat(parts))))).toBe(digestOf(plain));
  }
  expect(await unpack(pieces(Buffer.alloc(0)))).toHaveLength(0);
});

test.each(['gzip', 'zstd'] as const)(
  'a bad %s stream is refused, by its digest if it has one',
  async (name) => {
    const good = packed[name];
    await expect(unpack(pieces(good.subarray(0, -9)))).rejects.toMatchObject({
      code: 'invalid_image',
      message: expect.stringContaining(`it is not valid ${name}`),
    });
    const bad = Buffer.from(good).fill(0xff, 4, 60);
    const checked = verified(pieces(bad), { digest: digestOf(good) }, 'it');
    await expect(unpack(checked)).rejects.toThrow(`has the digest ${digestOf(bad)}`);
  },
);

test.each(['gzip', 'zstd'] as const)(
  'an endless %s stream stops at the limit, and its source is closed',
  async (name) => {
    let closed = false;
    async function* endless() {
      try {
        for (;;) yield packed[name];
      } finally {
        closed = true;
      }
    }
    await expect(
      collect(limited(decompress(endless(), 'it'), 5e6, 'a bomb'), 1e7, 'it'),
    ).rejects.toThrow('a bomb');
    await expect.poll(() => closed, { timeout: 30_000 }).toBe(true);
  },
);

test('refuses a huge zstd window and other compressors by name', async () => {
  const hugeWindow = Buffer.from('28b52ffd00a0010000', 'hex');
  await expect(unpack(pieces(hugeWindow))).rejects.toThrow(/window of more than 256 MiB/);
  await expect(unpack(pieces(Buffer.from('fd377a585a000004', 'hex')))).rejects.toThrow(/with xz/);
  await expect(unpack(pieces(Buffer.from('BZh91AY&SY')))).rejects.toThrow(/with bzip2/);
});
