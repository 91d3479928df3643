import { Blockd, BlockdError, keepsExactHoles, type BlobSupplier } from '@offshoot/block-client';
import { OffshootError } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';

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
      if (await keepsExactHoles(blockd, dir)) return blockd;
      throw new OffshootError(
        'unsupported',
        "images cannot be converted, because the image cache's folder is on a filesystem that " +
          'does not keep holes by the 4 KiB block; put it on ext4, XFS or Btrfs',
      );
    } catch (error) {
      await blockd.stop();
      throw error;
    }
  }
}
