import { join } from 'node:path';
import {
  blobPath,
  Blockd,
  BlockdError,
  CHUNK_BYTES,
  type BlobSupplier,
} from '@offshoot/block-client';
import { OffshootError, type BlobRef } from '@offshoot/contracts';
import { collect, type Bytes } from '@offshoot/oci';
import { untilAborted } from '@offshoot/service';

const MAX_DISK_BYTES = 2 ** 40;
/** Where ext4 keeps its superblock, and that block's fields. */
const SUPERBLOCK = { offset: 1024, length: 1024 };
const FIELDS = {
  blocksLow: 0x04,
  logBlockSize: 0x18,
  magic: 0x38,
  incompatible: 0x60,
  blocksHigh: 0x150,
};
const EXT4_MAGIC = 0xef53;
const HAS_64_BIT_COUNTS = 0x80;

export interface Candidate extends BlobRef {
  read(offset: number, length: number, signal: AbortSignal): Bytes;
}

function filesystemBytes(superblock: Buffer): number | undefined {
  if (superblock.readUInt16LE(FIELDS.magic) !== EXT4_MAGIC) return undefined;
  const isWide = superblock.readUInt32LE(FIELDS.incompatible) & HAS_64_BIT_COUNTS;
  const high = isWide ? superblock.readUInt32LE(FIELDS.blocksHigh) : 0;
  const blocks = high * 2 ** 32 + superblock.readUInt32LE(FIELDS.blocksLow);
  return blocks * 1024 * 2 ** superblock.readUInt32LE(FIELDS.logBlockSize);
}

/**
 * Has blockd open the layers, which reads the header and index of each, and returns the size of
 * their disk. The reads pass by every cache: they prove that the source has each layer, and a bad
 * image leaves nothing behind. `dir` is an empty folder, which the caller removes.
 */
export async function checkStack(
  candidates: Candidate[],
  {
    name,
    dir,
    blockdBinary,
    signal,
  }: { name: string; dir: string; blockdBinary: string; signal: AbortSignal },
): Promise<number> {
  const reads = new AbortController();
  let failure: Error | undefined;
  const blobs: BlobSupplier = {
    dir: join(dir, 'none'),
    async supply({ digest, sizeBytes }, chunk) {
      const offset = chunk * CHUNK_BYTES;
      const candidate = candidates.find(
        (each) => each.digest === digest && each.sizeBytes === sizeBytes,
      );
      try {
        if (!candidate) throw new Error(`blockd asked for ${digest}, which is no layer`);
        const bytes = candidate.read(
          offset,
          Math.min(CHUNK_BYTES, sizeBytes - offset),
          reads.signal,
        );
        return await collect(bytes, CHUNK_BYTES, 'a chunk');
      } catch (error) {
        failure ??= error as Error;
        throw error;
      }
    },
    touched: () => undefined,
  };
  const invalid = (why: string) =>
    new OffshootError('invalid_image', `the overlaybd image ${name} ${why}`);
  const blockd = await Blockd.start({ binary: blockdBinary, runDir: dir, frontEnd: 'none', blobs });
  try {
    const layers = candidates.map(blobPath);
    const { virtualBytes } = await untilAborted(blockd.inspect({ layers }), signal);
    if (virtualBytes > MAX_DISK_BYTES) {
      throw new OffshootError(
        'too_large',
        `the overlaybd image ${name} has a disk of more than 1 TiB`,
      );
    }
    const usedBytes =
      virtualBytes > 0
        ? filesystemBytes(await untilAborted(blockd.read({ layers, ...SUPERBLOCK }), signal))
        : undefined;
    if (usedBytes === undefined) throw invalid('holds no ext4 filesystem');
    if (usedBytes > virtualBytes) throw invalid('has a filesystem that is larger than its disk');
    return virtualBytes;
  } catch (error) {
    if (!(error instanceof BlockdError)) throw error;
    // The source's own error says more than blockd's account of it.
    if (failure) throw failure;
    if (error.code !== 'corrupt' && error.code !== 'invalid') throw error;
    throw invalid(`cannot be read: ${error.message.replace(/blob:(\w{64}):\d+/g, 'sha256:$1')}`);
  } finally {
    reads.abort();
    await blockd.stop();
  }
}
