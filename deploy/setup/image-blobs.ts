import { readFileSync, statSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import {
  contentKey,
  ensureArtifact,
  fileDigest,
  readImageDir,
  type BlobFile,
} from '@offshoot/assets';
import { compressLayer, DISK_BLOCK_BYTES } from '@offshoot/block-client';
import { withProgress } from './progress';

const BLOB = 'layer.zfile';
const DIGEST = 'digest';

function describe(dir: string): BlobFile {
  const path = join(dir, BLOB);
  return { path, digest: readFileSync(join(dir, DIGEST), 'utf8'), sizeBytes: statSync(path).size };
}

/** An image's layers in the compressed form that the object store takes. */
export async function ensureBlobs(cache: string, imageDir: string, blockd: string) {
  const { name, layers } = readImageDir(imageDir);
  const blobs: BlobFile[] = [];
  for (const { file, digest } of layers) {
    const dir = await ensureArtifact({
      dir: join(cache, 'blobs', contentKey(digest, `${DISK_BLOCK_BYTES}`)),
      check: describe,
      build: (workDir) =>
        withProgress(`compressing the ${name} image`, async () => {
          await compressLayer(blockd, join(imageDir, file), join(workDir, BLOB));
          await writeFile(join(workDir, DIGEST), await fileDigest(join(workDir, BLOB)));
        }),
    });
    blobs.push(describe(dir));
  }
  return blobs;
}
