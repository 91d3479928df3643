import { createHash } from 'node:crypto';
import { sidecarPath } from '@offshoot/block-client';
import { OffshootError, type Blob, type Image, type LayerRef } from '@offshoot/contracts';
import { writeDurably } from '@offshoot/durable-fs';
import { KeyedQueue } from '@offshoot/service';
import { inSpan } from '@offshoot/telemetry';
import type { Layers } from './layers';

/** Brings an image's layers from image-cache to this node, once each. */
export class ImageLayers {
  private readonly downloads = new KeyedQueue();

  constructor(
    private readonly layers: Layers,
    private readonly clusterToken: string,
  ) {}

  /** Runs `work` with the layers present and held. */
  async use<T>(image: Image, work: (refs: LayerRef[]) => Promise<T>): Promise<T> {
    // Named by content, so that images that share a layer share its file.
    const wanted = image.layers.map((layer) => ({ ...layer, id: layer.data.digest.slice(-40) }));
    const refs = wanted.map(({ id, fileBytes }) => ({ id, fileBytes }));
    this.layers.hold(refs);
    try {
      await this.layers.deleted();
      for (const layer of wanted) {
        await this.downloads.run(layer.id, async () => {
          if (this.layers.isSynced(layer)) return;
          const path = this.layers.pathOf(layer);
          await inSpan('fetch layer', () => this.download(layer.data, path), {
            attributes: { 'offshoot.layer.bytes': layer.fileBytes },
          });
          await this.download(layer.sidecar, sidecarPath(path));
          this.layers.markSynced([layer]);
        });
      }
      return await work(refs);
    } finally {
      this.layers.release(refs);
    }
  }

  private download(blob: Blob, path: string): Promise<void> {
    return writeDurably(path, this.verified(blob));
  }

  private async *verified({ url, digest }: Blob): AsyncGenerator<Uint8Array> {
    const hash = createHash('sha256');
    try {
      const headers = { authorization: `Bearer ${this.clusterToken}` };
      const { ok, status, body } = await fetch(url, { headers });
      if (!ok || !body) throw new Error(`GET ${url} gave status ${status}`);
      for await (const chunk of body as AsyncIterable<Uint8Array>) {
        hash.update(chunk);
        yield chunk;
      }
    } catch (cause) {
      throw new OffshootError('unavailable', 'image-cache did not supply a layer', { cause });
    }
    if (`sha256:${hash.digest('hex')}` !== digest) {
      throw new OffshootError('corrupt', `an image's layer does not match its digest ${digest}`);
    }
  }
}
