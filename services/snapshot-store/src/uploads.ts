import { blobKey, OffshootError, type BlobRef } from '@offshoot/contracts';
import { Slots } from '@offshoot/service';
import { annotate, counter, inSpan } from '@offshoot/telemetry';
import { nodeBlob } from './node-blob';
import { inTurn, type Parts } from './parts';
import { retain } from './retain';

const MAX_UPLOADS = 1000;
const QUEUE_MS = 600_000;

const uploadedBytes = counter('offshoot.store.uploaded.bytes', 'Bytes of blobs copied from nodes');
const uploads = counter('offshoot.store.uploads', 'Blobs that nodes asked to have stored');

/** Copies blobs from nodes to the object store. */
export class Uploads {
  /** Those that wait for their turn count too. */
  count = 0;
  private readonly slots: Slots;

  constructor(private readonly parts: Parts) {
    this.slots = new Slots(parts.options.parallelUploads);
  }

  async upload(blob: BlobRef, url: string): Promise<void> {
    const { parts } = this;
    if (this.count >= MAX_UPLOADS) {
      throw new OffshootError('limit_exceeded', `${MAX_UPLOADS} uploads are waiting already`);
    }
    this.count++;
    try {
      const work = async (lost: AbortSignal) => {
        await retain(parts, [blob.digest]);
        const whole = (await parts.store.size(blobKey(blob.digest))) === blob.sizeBytes;
        annotate({ 'offshoot.store.bytes': blob.sizeBytes, 'offshoot.store.skipped': whole });
        if (!whole) await this.slots.run(lost, () => this.copy(blob, url, lost));
        uploads.add(1, { outcome: whole ? 'skipped' : 'copied' });
      };
      await inTurn(parts, `upload:${blob.digest}`, work, QUEUE_MS);
    } finally {
      this.count--;
    }
  }

  private copy(blob: BlobRef, url: string, lost: AbortSignal): Promise<void> {
    const { digest, sizeBytes } = blob;
    const read = nodeBlob(url, blob, this.parts.options);
    return inSpan('store blob', async () => {
      await this.parts.store.putFrom(blobKey(digest), { sizeBytes, sha256: digest, read }, lost);
      uploadedBytes.add(sizeBytes);
      // A long copy outlasts the first lease.
      await retain(this.parts, [digest]);
    });
  }
}
