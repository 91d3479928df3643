import type { BlobRef } from '@offshoot/contracts';
import { CHUNK_BYTES, chunkKey, chunkLength } from './chunks';

/** A wrong size gives a chunk of the wrong length, which must not reach another reader. */
export const wantId = (blob: BlobRef, chunk: number): string =>
  `${blob.digest}/${blob.sizeBytes}/${chunk}`;

/** A chunk that is on its way. Every reader of it waits for the one `bytes`. */
export class Want {
  readonly id: string;
  readonly key: string;
  readonly length: number;
  /** Where it lies in its own blob. */
  readonly offset: number;
  readonly bytes: Promise<Buffer>;
  resolve!: (bytes: Buffer) => void;
  reject!: (error: unknown) => void;
  settled = false;
  /** The fetches in progress that will bring it. */
  carriers = 0;
  /** The latest of them, and how much of its answer must arrive. */
  ride: { run: { arrivedBytes: number }; endsAt: number } | undefined;
  /** True once it has been queued as a guest's read. */
  urgent = false;
  /** True if a reader waits for it, which is not so for a mere prefetch. */
  awaited = false;
  /** Runs out when an urgent reader has waited long enough for a bulk fetch. */
  patience: NodeJS.Timeout | undefined;

  constructor(
    readonly blob: BlobRef,
    readonly chunk: number,
    readonly fresh: boolean,
    /** Where a pack holds a copy of it. */
    readonly copy?: { blob: BlobRef; offset: number },
  ) {
    this.id = wantId(blob, chunk);
    this.key = chunkKey(blob.digest, chunk);
    this.length = chunkLength(blob, chunk);
    this.offset = chunk * CHUNK_BYTES;
    this.bytes = new Promise((resolve, reject) => Object.assign(this, { resolve, reject }));
    // A chunk that was fetched ahead may have no reader to hear of its failure.
    this.bytes.catch(() => undefined);
  }
}
