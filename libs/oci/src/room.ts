import { statfs } from 'node:fs/promises';
import { OffshootError } from '@offshoot/contracts';
import type { Bytes } from './content';

const MAX_RESERVE_BYTES = 2 ** 30;
const RESERVED_SHARE = 1 / 20;
const CHECK_EVERY_BYTES = 8 * 2 ** 20;

/** Throws `no_space` if `bytes` more in `dir` would eat into what is kept free for everyone else. */
export async function requireRoom(dir: string, bytes: number): Promise<void> {
  const { bavail, blocks, bsize } = await statfs(dir);
  const reserveBytes = Math.min(MAX_RESERVE_BYTES, blocks * bsize * RESERVED_SHARE);
  if (bavail * bsize - bytes >= reserveBytes) return;
  throw new OffshootError(
    'no_space',
    `the disk for scratch files has no room for this image: ${Math.ceil(reserveBytes / 2 ** 20)} MiB of it must stay free`,
  );
}

/** Passes on bytes that will be written in `dir`, for as long as there is room for them. */
export async function* whileRoom(dir: string, bytes: Bytes): AsyncGenerator<Uint8Array> {
  let uncheckedBytes = Infinity;
  for await (const chunk of bytes) {
    if ((uncheckedBytes += chunk.length) >= CHECK_EVERY_BYTES) {
      await requireRoom(dir, chunk.length);
      uncheckedBytes = 0;
    }
    yield chunk;
  }
}
