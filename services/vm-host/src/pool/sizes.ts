/** Of built machines, and of warm guests. */
export const KINDS_KEPT = 16;

export interface PoolSizes {
  /** For each shape. */
  empty: number;
  /** At most, as demand has it. */
  built: number;
  warm: number;
}

/** All of them take memory, so a small machine keeps fewer. A fixed pool holds only empty VMMs. */
export function poolSizes(
  { fixed, warm }: { fixed: number | undefined; warm: number | undefined },
  memoryTotalMib: number,
): PoolSizes {
  const share = (most: number, mibEach: number) =>
    fixed === undefined ? Math.min(most, Math.floor(memoryTotalMib / mibEach)) : 0;
  return { empty: fixed ?? 8, built: share(64, 256), warm: warm ?? share(32, 1024) };
}
