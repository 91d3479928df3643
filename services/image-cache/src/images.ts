import { join } from 'node:path';
import { readImageDir } from '@offshoot/assets';
import { sidecarPath } from '@offshoot/block-client';
import type { Image } from '@offshoot/contracts';

export const BLOB_ROUTE = '/v1/blobs';

export interface BuiltIn {
  dir: string;
  warmUp: Image['warmUp'];
}

/** The images that this service supplies, and the files of their layers by digest. */
export class Images {
  private readonly images = new Map<string, Image>();
  private readonly files = new Map<string, string>();

  /** `url` is where nodes reach this service. */
  constructor(private readonly url: string) {}

  add({ dir, warmUp }: BuiltIn): void {
    const { name, sizeBytes, config, layers } = readImageDir(dir);
    this.images.set(name, {
      name,
      diskBytes: sizeBytes,
      defaults: config,
      warmUp,
      layers: layers.map(({ file, digest, sumsDigest, fileBytes }) => ({
        data: this.offer(digest, join(dir, file)),
        sidecar: this.offer(sumsDigest, sidecarPath(join(dir, file))),
        fileBytes,
      })),
    });
  }

  find(name: string): Image | null {
    return this.images.get(name) ?? null;
  }

  names(): string[] {
    return [...this.images.keys()];
  }

  fileOf(digest: string): string | undefined {
    return this.files.get(digest);
  }

  private offer(digest: string, path: string) {
    this.files.set(digest, path);
    return { digest, url: `${this.url}${BLOB_ROUTE}/${digest}` };
  }
}
