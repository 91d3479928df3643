import { mkdtemp, open, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Blockd, BlockdError, type BlobSupplier } from '@offshoot/block-client';
import { OffshootError } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';

const BLOCK_BYTES = 4096;
const PROBE_BYTES = 4 * BLOCK_BYTES;

/** The converter's own blockd, which exports nothing. It starts on first use, and after it dies. */
export class LayerDaemon {
  private running: Promise<Blockd> | null = null;

  constructor(
    private readonly parts: { binary: string; dir: string; blobs: BlobSupplier; log: Logger },
  ) {}

  /** `work` must be safe to repeat: it runs once more if blockd could not answer. */
  async use<T>(work: (blockd: Blockd) => Promise<T>): Promise<T> {
    const running = this.current();
    const blockd = await running;
    try {
      return await work(blockd);
    } catch (error) {
      if (!(error instanceof BlockdError && error.code === 'unavailable')) throw error;
      const alive = await blockd.stats().then(
        () => true,
        () => false,
      );
      if (alive) throw error;
      await blockd.stop();
      if (this.running === running) this.running = null;
      return work(await this.current());
    }
  }

  async stop(): Promise<void> {
    // A start that failed was reported to its caller, and left no process.
    const blockd = await this.running?.catch(() => null);
    await blockd?.stop();
  }

  private current(): Promise<Blockd> {
    this.running ??= this.start().catch((error: unknown) => {
      this.running = null;
      throw error;
    });
    return this.running;
  }

  private async start(): Promise<Blockd> {
    const { binary, dir, blobs, log } = this.parts;
    const onLog = (line: string) => log.warn({ line }, "the converter's blockd");
    const blockd = await Blockd.start({ binary, runDir: dir, frontEnd: 'none', blobs, onLog });
    try {
      await requireExactHoles(blockd, dir);
      return blockd;
    } catch (error) {
      await blockd.stop();
      throw error;
    }
  }
}

/** Where a write makes its neighbours count as written, a layer would zero what lies under them. */
async function requireExactHoles(blockd: Blockd, parent: string): Promise<void> {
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
    if ((await capture('sparse', [full.path])).mappedBytes !== BLOCK_BYTES) {
      throw new OffshootError(
        'unsupported',
        "images cannot be converted, because the image cache's folder is on a filesystem that " +
          'does not keep holes by the 4 KiB block; put it on ext4, XFS or Btrfs',
      );
    }
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}
