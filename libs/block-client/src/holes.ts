import { mkdtemp, open, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Blockd } from './blockd';

const BLOCK_BYTES = 4096;
const PROBE_BYTES = 4 * BLOCK_BYTES;

/** Where a write makes its neighbours count as written, a layer would zero what lies under them. */
export async function keepsExactHoles(blockd: Blockd, parent: string): Promise<boolean> {
  const dir = await mkdtemp(join(parent, 'probe-'));
  const capture = (name: string, base: string[]) =>
    blockd.captureFile({
      path: join(dir, name),
      out: join(dir, `${name}.lsmt`),
      sizeBytes: PROBE_BYTES,
      base,
    });
  try {
    await writeFile(join(dir, 'full'), Buffer.alloc(PROBE_BYTES, 1));
    const sparse = await open(join(dir, 'sparse'), 'w');
    try {
      await sparse.truncate(PROBE_BYTES);
      await sparse.write(Buffer.alloc(BLOCK_BYTES, 2), 0, BLOCK_BYTES, BLOCK_BYTES);
    } finally {
      await sparse.close();
    }
    const full = await capture('full', []);
    return (await capture('sparse', [full.path])).mappedBytes === BLOCK_BYTES;
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}
