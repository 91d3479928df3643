import { MIB, OffshootError } from '@offshoot/contracts';
import {
  compressionOf,
  decompress,
  limited,
  MAGIC_BYTES,
  peek,
  verified,
  type Bytes,
  type Layer,
} from '@offshoot/oci';

/** A layer's plain bytes. They end with an error unless its size, digest and diffId are all right. */
export async function* unpack(
  stored: Bytes,
  layer: Layer,
  what: string,
  maxBytes: number,
): AsyncGenerator<Uint8Array> {
  const tooLarge = `${what} unpacks to more than ${Math.floor(maxBytes / MIB)} MiB`;
  if (layer.size > maxBytes) throw new OffshootError('too_large', tooLarge);
  const { head, all } = await peek(verified(stored, layer, what), MAGIC_BYTES);
  if (layer.digest === layer.diffId && !compressionOf(head)) return yield* all;
  const plain = limited(decompress(all, what), maxBytes, tooLarge);
  yield* verified(plain, { digest: layer.diffId }, `the content of ${what}`);
}
