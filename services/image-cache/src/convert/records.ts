import { createHash } from 'node:crypto';
import { blobRef, type BlobRef } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { z } from 'zod';

/** Raise it whenever the same tars would give a different filesystem. Old results are then unused. */
const CONVERTER_VERSION = 1;

/** A stored format. It lists the whole stack, as a layer fits only the blobs that it was made on. */
const record = z.object({ version: z.literal(1), layers: z.array(blobRef).min(1) });

const sha256 = (text: string) => createHash('sha256').update(text).digest('hex');

/** The OCI chain id of each prefix of an image's layers. */
export function chainIds(diffIds: string[]): string[] {
  let chain = '';
  return diffIds.map(
    (diffId) => (chain = chain ? `sha256:${sha256(`${chain} ${diffId}`)}` : diffId),
  );
}

export function recordKey(project: string, chainId: string, diskBytes: number): string {
  return `conversions/v${CONVERTER_VERSION}/${sha256(project)}/${diskBytes}/${chainId.replace(':', '-')}`;
}

/** Null if there is none, or none that can be read: the layer is then converted again. */
export async function readRecord(store: ObjectStore, key: string): Promise<BlobRef[] | null> {
  const body = await store.get(key);
  if (!body) return null;
  try {
    return record.parse(JSON.parse(body.toString())).layers;
  } catch {
    // A record only saves work, so a damaged one is a miss.
    return null;
  }
}

export function writeRecord(store: ObjectStore, key: string, layers: BlobRef[]): Promise<void> {
  return store.put(key, Buffer.from(JSON.stringify({ version: 1, layers })));
}
