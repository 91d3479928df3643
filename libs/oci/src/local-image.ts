import type { Readable } from 'node:stream';
import { OffshootError } from '@offshoot/contracts';

export interface LocalImage {
  /** The digest of its manifest. */
  manifest: string;
  /** The manifest, the configuration and the layers. */
  blobs: { digest: string; sizeBytes: number; open(): Readable }[];
  close(): Promise<void>;
}

export const isLocalSource = (source: string): boolean =>
  /^(oci|oci-archive|docker-archive):(?!\d+\/)/.test(source);

export function readLocalImage(source: string): Promise<LocalImage> {
  return Promise.reject(new OffshootError('unsupported', `${source} cannot be read`));
}
