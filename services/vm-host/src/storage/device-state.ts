import { hash } from 'node:crypto';
import { gunzipSync, gzipSync } from 'node:zlib';
import { OffshootError, type PortableSnapshot, type SnapshotManifest } from '@offshoot/contracts';

export interface Snapshot {
  manifest: SnapshotManifest;
  deviceState: Buffer;
}

export const sha256 = (bytes: Buffer | string) => hash('sha256', bytes);

export const damagedState = (id: string, cause?: unknown) =>
  new OffshootError('corrupt', `the device state of snapshot ${id} is damaged`, { cause });

/** The form in which a snapshot travels. Its layers must all be blobs. */
export const packed = ({ manifest, deviceState }: Snapshot): PortableSnapshot => ({
  manifest,
  deviceState: gzipSync(deviceState).toString('base64'),
});

/** The form that a restore takes. */
export function unpacked({ manifest, deviceState }: PortableSnapshot): Snapshot {
  let state: Buffer;
  try {
    state = gunzipSync(Buffer.from(deviceState, 'base64'));
  } catch (cause) {
    throw damagedState(manifest.id, cause);
  }
  if (sha256(state) !== manifest.deviceStateSha256) throw damagedState(manifest.id);
  return { manifest, deviceState: state };
}
