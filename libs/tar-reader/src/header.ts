import { malformed } from './errors';

export const BLOCK_BYTES = 512;

export interface Header {
  format: 'v7' | 'ustar' | 'gnu';
  flag: string;
  name: Buffer;
  linkName: Buffer;
  mode: number;
  uid: number;
  gid: number;
  size: number;
  mtime: number;
  devMajor: number;
  devMinor: number;
}

const ZERO_BLOCK = Buffer.alloc(BLOCK_BYTES);
const CHECKSUM_AT = 148;
const CHECKSUM_BYTES = 8;
const SPACE = 0x20;

/** Also true of a shorter run of zeros. */
export function isZeroBlock(block: Buffer): boolean {
  return block.equals(ZERO_BLOCK.subarray(0, block.length));
}

export function padded(length: number): number {
  return Math.ceil(length / BLOCK_BYTES) * BLOCK_BYTES;
}

/** A copy, so that a name does not keep its whole chunk in memory. */
export function untilNul(bytes: Buffer): Buffer {
  const end = bytes.indexOf(0);
  return Buffer.from(end < 0 ? bytes : bytes.subarray(0, end));
}

/** Octal text, or GNU's base 256, which is two's complement after a marker bit. */
export function numberAt(block: Buffer, at: number, length: number, what: string): number {
  const first = block.readUInt8(at);
  if (first & 0x80) {
    const bits = BigInt(`0x${block.toString('hex', at, at + length)}`);
    const value = Number(BigInt.asIntN(length * 8 - 1, bits));
    if (!Number.isSafeInteger(value)) throw malformed(`has a ${what} that is out of range`);
    return value;
  }
  const digits = /^[ \0]*([0-7]*)[ \0]*$/.exec(block.toString('latin1', at, at + length))?.[1];
  if (digits === undefined) throw malformed(`has a ${what} that is not a number`);
  return digits === '' ? 0 : parseInt(digits, 8);
}

function hasRightChecksum(block: Buffer): boolean {
  const stored = block.toString('latin1', CHECKSUM_AT, CHECKSUM_AT + CHECKSUM_BYTES);
  const digits = /^[ \0]*([0-7]+)/.exec(stored)?.[1];
  if (digits === undefined) return false;
  let sum = 0;
  let highBytes = 0;
  for (let at = 0; at < BLOCK_BYTES; at++) {
    const byte = at >= CHECKSUM_AT && at < CHECKSUM_AT + CHECKSUM_BYTES ? SPACE : (block[at] ?? 0);
    sum += byte;
    highBytes += byte >> 7;
  }
  // Some old programs summed signed bytes.
  return [sum, sum - 256 * highBytes].includes(parseInt(digits, 8));
}

/** `position` is the block's place in the archive, for the message. */
export function parseHeader(block: Buffer, position: number): Header {
  if (!hasRightChecksum(block)) {
    throw malformed(
      position === 0
        ? 'does not start with a tar header'
        : `has a damaged header at byte ${position}`,
    );
  }
  const magic = block.toString('latin1', 257, 263);
  const format = magic === 'ustar\0' ? 'ustar' : magic === 'ustar ' ? 'gnu' : 'v7';
  const flag = block.toString('latin1', 156, 157);
  let name = untilNul(block.subarray(0, 100));
  if (format === 'ustar' && block[345] !== 0) {
    // star keeps two times in the end of the prefix's field.
    const end = block.toString('latin1', 508) === 'tar\0' ? 476 : 500;
    name = Buffer.concat([untilNul(block.subarray(345, end)), Buffer.from('/'), name]);
  }
  const isDevice = format !== 'v7' && (flag === '3' || flag === '4');
  const size = numberAt(block, 124, 12, 'size');
  if (size < 0) throw malformed('has a negative size');
  return {
    format,
    flag,
    name,
    linkName: untilNul(block.subarray(157, 257)),
    mode: numberAt(block, 100, 8, 'mode') & 0o7777,
    uid: numberAt(block, 108, 8, 'uid'),
    gid: numberAt(block, 116, 8, 'gid'),
    size,
    mtime: numberAt(block, 136, 12, 'time'),
    devMajor: isDevice ? numberAt(block, 329, 8, 'device number') : 0,
    devMinor: isDevice ? numberAt(block, 337, 8, 'device number') : 0,
  };
}
