import { OffshootError } from '@offshoot/contracts';
import type { Bytes, Layer } from '@offshoot/oci';
import type { Progress } from '../progress';
import type { Repository } from './registry';
import { Spool } from './spool';

const DOWNLOADS_AT_ONCE = 3;

interface Claim {
  spool: Spool;
  /** Whether the claimant's own download fills it. */
  isOwn: boolean;
  release(): Promise<void>;
}

/** The scratch space of all imports. Images that are pulled together share a layer's download. */
export class Spools {
  usedBytes = 0;
  private readonly spools = new Map<string, { spool: Spool; claims: number }>();

  constructor(
    private readonly dir: string,
    readonly maxBytes: number,
  ) {}

  /** Nothing if there is no room. */
  claim(
    key: string,
    sizeBytes: number,
    download: (signal: AbortSignal) => Bytes,
  ): Claim | undefined {
    const found = this.spools.get(key);
    if (!found && this.usedBytes + sizeBytes > this.maxBytes) return undefined;
    if (!found) this.usedBytes += sizeBytes;
    const entry = found ?? { spool: new Spool(this.dir, download), claims: 0 };
    this.spools.set(key, entry);
    entry.claims++;
    const release = async () => {
      if (--entry.claims > 0) return;
      this.spools.delete(key);
      await entry.spool.close().finally(() => (this.usedBytes -= sizeBytes));
    };
    return { spool: entry.spool, isOwn: !found, release };
  }
}

/**
 * Downloads one image's layers ahead of their conversion. Nothing starts until a layer is read:
 * all below that one were cached, and so none above it is. A layer for which there is no room is
 * streamed when its turn comes.
 */
export class Downloads {
  private readonly claims = new Map<number, Claim>();
  private next = 0;
  private running = 0;
  /** Every release so far: a reader may be in one when the import ends. */
  private released: Promise<unknown> | undefined;

  constructor(
    private readonly spools: Spools,
    /** Only imports of one scope share downloads. */
    private readonly scope: string,
    private readonly repository: Repository,
    private readonly layers: Layer[],
    private readonly progress: Progress,
  ) {}

  async *read(index: number, signal: AbortSignal): AsyncGenerator<Uint8Array> {
    const layer = this.layers[index];
    if (!layer) throw new RangeError(`there is no layer ${index}`);
    await this.releaseBelow(index);
    this.next = Math.max(this.next, index);
    this.startMore();
    this.next = Math.max(this.next, index + 1);
    const claim = this.claims.get(index);
    let position = 0;
    try {
      for await (const chunk of claim?.spool.read(signal) ?? []) {
        position += chunk.length;
        yield chunk;
      }
    } catch (error) {
      // A full disk, or the end of another import's login, is no reason for this one to fail.
      const isFromRegistry = error instanceof OffshootError && error.code !== 'no_space';
      if (signal.aborted || (claim?.isOwn && isFromRegistry)) throw error;
    }
    await this.releaseBelow(index + 1);
    this.startMore();
    for await (const chunk of this.repository.download(layer, this.caller(signal), position)) {
      position += chunk.length;
      this.report(index, layer, position);
      yield chunk;
    }
  }

  async close(): Promise<void> {
    this.next = Infinity;
    await this.releaseBelow(Infinity);
  }

  private startMore(): void {
    for (
      let layer;
      this.running < DOWNLOADS_AT_ONCE && (layer = this.layers[this.next]);
      this.next++
    ) {
      if (layer.size <= this.spools.maxBytes && !this.start(this.next, layer)) return;
    }
  }

  private start(index: number, layer: Layer): boolean {
    const claim = this.spools.claim(
      `${this.scope} ${layer.digest} ${layer.size}`,
      layer.size,
      (signal) => this.repository.download(layer, this.caller(signal)),
    );
    if (!claim) return false;
    const { spool } = claim;
    const report = () => this.report(index, layer, spool.writtenBytes);
    spool.events.on('change', report);
    const release = () => {
      spool.events.off('change', report);
      return claim.release();
    };
    this.claims.set(index, { ...claim, release });
    this.running++;
    void spool.ended.then(() => {
      this.running--;
      this.startMore();
    });
    report();
    return true;
  }

  private async releaseBelow(end: number): Promise<void> {
    const passed = [...this.claims].filter(([index]) => index < end);
    for (const [index] of passed) this.claims.delete(index);
    this.released = Promise.all([this.released, ...passed.map(([, claim]) => claim.release())]);
    await this.released;
  }

  private caller(signal: AbortSignal) {
    return { signal, log: (line: string) => this.progress.log(line) };
  }

  private report(index: number, { digest, size }: Layer, doneBytes: number): void {
    this.progress.task({
      id: `download ${digest}`,
      label: `download layer ${index + 1}`,
      doneBytes,
      totalBytes: size,
      state: doneBytes === size ? 'done' : 'running',
    });
  }
}
