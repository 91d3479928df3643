import { statfs } from 'node:fs/promises';
import { MIB } from '@offshoot/contracts';
import type { Layers } from '../storage/layers';
import type { Snapshots } from '../storage/snapshots';

/** A small disk keeps this share free, if that is less than the setting. */
const RESERVED_SHARE = 0.2;

export interface DiskSpace {
  availableMib: number;
  totalMib: number;
}

export async function diskSpace(dir: string): Promise<DiskSpace> {
  const { bavail, blocks, bsize } = await statfs(dir);
  return { availableMib: Math.floor((bavail * bsize) / MIB), totalMib: (blocks * bsize) / MIB };
}

export interface EvictionParts {
  layers: Pick<Layers, 'deleted'>;
  snapshots: Pick<Snapshots, 'oldestFirst' | 'isStored'>;
  drop(snapshotId: string): Promise<void>;
  space(): Promise<DiskSpace>;
  reservedMib: number;
}

/** Makes room on a disk that is nearly full, from snapshots that the object store has too. */
export async function evict(parts: EvictionParts): Promise<void> {
  const { layers, snapshots, reservedMib } = parts;
  const isShort = async () => {
    const { availableMib, totalMib } = await parts.space();
    return availableMib < Math.min(reservedMib, totalMib * RESERVED_SHARE);
  };
  if (!(await isShort())) return;
  for (const { id } of snapshots.oldestFirst()) {
    if (!snapshots.isStored(id)) continue;
    await parts.drop(id);
    await layers.deleted();
    if (!(await isShort())) return;
  }
}
