import { layersOf, type BlobRef, type SnapshotManifest } from '@offshoot/contracts';
import type { RedisIndex } from './redis-index';

/** The blobs that one object makes its project pay for, as the index keeps them. */
export const chargeOf = (project: string, blobs: BlobRef[]): string =>
  [project, ...blobs.map(({ digest, sizeBytes }) => `${digest}=${sizeBytes}`)].join(' ');

/** A snapshot is charged for what sandboxes wrote, and not for its image or its boot. */
export function chargeOfSnapshot(manifest: SnapshotManifest): string {
  const { origin } = manifest;
  if (origin.kind === 'boot') return '';
  const blobs = layersOf(manifest).flatMap(({ own, digest, fileBytes }) =>
    own && digest ? { digest, sizeBytes: fileBytes } : [],
  );
  return chargeOf(origin.project, blobs);
}

export async function storageOf(index: RedisIndex, only: string | undefined) {
  const fields =
    only === undefined
      ? await index.command<string[]>('HGETALL', 'storage')
      : [only, await index.command<string | null>('HGET', 'storage', only)];
  return fields.flatMap((project, at) => {
    const bytes = at % 2 === 0 ? Number(fields[at + 1]) : 0;
    return project && bytes > 0 ? { project, bytes } : [];
  });
}
