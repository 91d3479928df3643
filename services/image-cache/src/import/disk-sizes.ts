import { DEFAULT_DISK_MIB, MIB } from '@offshoot/contracts';

const LARGE_DISK_MIB = 32 * 1024;
/** Layers that would swell more than this to fill the large disk are more likely a bomb. */
const MAX_SWELLING = 16;

/**
 * The filesystem to convert for, and whether the usual one is worth a try before it. `storedBytes`
 * is the size of all layers as they are stored.
 */
export function planDisk(askedMib: number | undefined, storedBytes: number) {
  const mayBeLarge = storedBytes * MAX_SWELLING > LARGE_DISK_MIB * MIB;
  const diskMib = askedMib ?? (mayBeLarge ? LARGE_DISK_MIB : DEFAULT_DISK_MIB);
  const tryUsual = diskMib > DEFAULT_DISK_MIB && storedBytes <= DEFAULT_DISK_MIB * MIB;
  return { diskMib, tryUsual };
}
