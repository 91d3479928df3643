const SECTOR_BYTES = 512;
const MAGICS = { zstd: '28b52ffd', xz: 'fd377a58', gzip: '1f8b' } as const;

export interface KernelPayload {
  /** Also the name of the program that unpacks it. */
  compression: string;
  data: Buffer;
}

/** Finds the compressed ELF kernel in a bzImage, by the header of the x86 boot protocol. */
export function kernelPayload(image: Buffer): KernelPayload {
  if (image.length < 0x250 || image.toString('latin1', 0x202, 0x206) !== 'HdrS') {
    throw new Error('the kernel is not a bzImage');
  }
  const setupSectors = image.readUInt8(0x1f1) || 4;
  const start = (setupSectors + 1) * SECTOR_BYTES + image.readUInt32LE(0x248);
  const end = start + image.readUInt32LE(0x24c);
  if (end > image.length) throw new Error('the kernel is truncated');

  const head = image.toString('hex', start, Math.min(start + 4, end));
  const compression = Object.entries(MAGICS).find(([, magic]) => head.startsWith(magic))?.[0];
  if (!compression) throw new Error(`the kernel's compression is unknown (magic ${head})`);
  // The build appends the unpacked size, except to gzip, whose own trailer ends with it.
  return { compression, data: image.subarray(start, compression === 'gzip' ? end : end - 4) };
}
