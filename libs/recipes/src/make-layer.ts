import { createReadStream } from 'node:fs';
import { mkdir, mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Blockd, keepsExactHoles } from '@offshoot/block-client';
import { applyLayer } from '@offshoot/rootfs';

interface LayerOrder {
  blockdBinary: string;
  /** A plain tar, with whiteouts. */
  changes: string;
  /** The plain layers that it goes on top of, lowest first. */
  below: string[];
  diskBytes: number;
  out: string;
  signal: AbortSignal;
  onRead(bytes: number): void;
}

/** Writes the disk layer that holds the blocks which a tar of changes alters. */
export async function makeLayer(order: LayerOrder): Promise<void> {
  const { blockdBinary: binary, below: layers, diskBytes, out, signal } = order;
  async function* tar() {
    for await (const chunk of createReadStream(order.changes) as AsyncIterable<Buffer>) {
      order.onRead(chunk.length);
      yield chunk;
    }
  }
  const dir = `${out}.scratch`;
  // The cache's path may be too long for a socket.
  const runDir = await mkdtemp(join(tmpdir(), 'offshoot-layer-'));
  let blockd: Blockd | undefined;
  try {
    await mkdir(dir);
    const daemon = (blockd = await Blockd.start({ binary, runDir, frontEnd: 'none' }));
    if (!(await keepsExactHoles(daemon, dir)))
      throw new Error('the cache is on a filesystem that does not keep holes by the 4 KiB block');
    const lower = (offset: number, length: number) => daemon.read({ layers, offset, length });
    const path = await applyLayer({ tar: tar(), lower, diskBytes, dir, signal });
    await daemon.captureFile({ path, sizeBytes: diskBytes, base: layers, out });
  } finally {
    await blockd?.stop();
    for (const each of [dir, runDir]) await rm(each, { recursive: true, force: true });
  }
}
