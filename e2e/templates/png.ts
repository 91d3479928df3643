/** Throws unless the bytes begin as a PNG does. */
export function sizeOfPng(bytes: Uint8Array): { width: number; height: number } {
  const png = Buffer.from(bytes);
  if (png.toString('latin1', 1, 4) !== 'PNG') throw new Error('this is not a PNG');
  return { width: png.readUInt32BE(16), height: png.readUInt32BE(20) };
}
