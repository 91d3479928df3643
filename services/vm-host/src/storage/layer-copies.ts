import { readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { blobRef, type BlobRef } from '@offshoot/contracts';
import * as z from 'zod';
import type { BlobHolds } from './blob-holds';

const SUFFIX = '.blob';

/** A stored format. Compression is repeatable, so one that is lost costs only time. */
const copyFile = blobRef.extend({ version: z.literal(1) });

/** Which blob each layer file has become, so that no layer is compressed or uploaded twice. */
export class LayerCopies {
  private readonly copies = new Map<string, BlobRef>();

  constructor(
    private readonly dir: string,
    private readonly holds: BlobHolds,
  ) {}

  async load(isHeld: (layerId: string) => boolean): Promise<void> {
    for (const name of await readdir(this.dir)) {
      const id = name.slice(0, -SUFFIX.length);
      if (!name.endsWith(SUFFIX) || !isHeld(id)) continue;
      try {
        const { digest, sizeBytes } = copyFile.parse(
          JSON.parse(await readFile(this.pathOf(id), 'utf8')),
        );
        if (isHeld(id)) this.enter(id, { digest, sizeBytes });
      } catch {
        // A power cut tore it, and it is written again when it is needed.
      }
    }
  }

  of(layerId: string): BlobRef | undefined {
    return this.copies.get(layerId);
  }

  /** The caller holds the layer, and the blob is staged or in the object store. */
  async note(layerId: string, blob: BlobRef): Promise<void> {
    this.enter(layerId, blob);
    // On a full disk it is remembered only while this process lives.
    await writeFile(this.pathOf(layerId), JSON.stringify({ version: 1, ...blob })).catch(
      () => undefined,
    );
  }

  forget(layerId: string): Promise<void> {
    this.leave(layerId);
    return rm(this.pathOf(layerId), { force: true });
  }

  private enter(layerId: string, blob: BlobRef): void {
    this.leave(layerId);
    this.copies.set(layerId, blob);
    this.holds.hold(blob.digest);
  }

  private leave(layerId: string): void {
    const blob = this.copies.get(layerId);
    if (this.copies.delete(layerId) && blob) this.holds.release(blob.digest);
  }

  private pathOf(layerId: string): string {
    return join(this.dir, `${layerId}${SUFFIX}`);
  }
}
