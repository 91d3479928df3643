import type { EntryType } from '@offshoot/tar-reader';

const BLOCK_BYTES = 512;
const NAME_BYTES = 100;
const TYPE_FLAGS: Record<EntryType, string> = {
  file: '0',
  hardlink: '1',
  symlink: '2',
  char: '3',
  block: '4',
  directory: '5',
  fifo: '6',
};

/** Names are bytes, one to a character, since a file's name need not be UTF-8. */
export const nameBytes = (text: string) => Buffer.from(text).toString('latin1');
export const nameText = (bytes: string) => Buffer.from(bytes, 'latin1').toString();

export interface TarHeader {
  type: EntryType;
  /** This, `linkName` and `xattrs` are in the form of `nameBytes`. */
  name: string;
  linkName?: string;
  mode: number;
  uid?: number;
  gid?: number;
  mtimeSeconds: number;
  sizeBytes?: number;
  device?: [major: number, minor: number];
  xattrs?: [name: string, value: string][];
}

export const TAR_END = Buffer.alloc(2 * BLOCK_BYTES);

/** The zeros that follow a file of this size. */
export const tarPadding = (sizeBytes: number) =>
  TAR_END.subarray(0, (BLOCK_BYTES - (sizeBytes % BLOCK_BYTES)) % BLOCK_BYTES);

/** A record's length counts its own digits. */
function paxRecord([key, value]: [string, string]): string {
  const rest = ` ${key}=${value}\n`;
  const length = rest.length + String(rest.length + String(rest.length).length).length;
  return `${length}${rest}`;
}

/** Writes one ustar block, and adds to `records` whatever does not fit it. */
function ustar(flag: string, header: TarHeader, records: [string, string][]): Buffer {
  const block = Buffer.alloc(BLOCK_BYTES);
  const text = (offset: number, key: string, value = '') => {
    if (value.length > NAME_BYTES) records.push([key, value]);
    block.write(value, offset, NAME_BYTES, 'latin1');
  };
  const octal = (offset: number, digits: number, key: string, value = 0) => {
    const fits = value >= 0 && value < 8 ** digits;
    if (!fits) records.push([key, String(value)]);
    block.write((fits ? value : 0).toString(8).padStart(digits, '0'), offset);
  };
  text(0, 'path', header.name);
  octal(100, 7, 'mode', header.mode & 0o7777);
  octal(108, 7, 'uid', header.uid);
  octal(116, 7, 'gid', header.gid);
  octal(124, 11, 'size', header.sizeBytes);
  octal(136, 11, 'mtime', header.mtimeSeconds);
  block.write(`        ${flag}`, 148);
  text(157, 'linkpath', header.linkName);
  block.write('ustar\x0000', 257);
  octal(329, 7, 'SCHILY.devmajor', header.device?.[0]);
  octal(337, 7, 'SCHILY.devminor', header.device?.[1]);
  const sum = block.reduce((total, byte) => total + byte, 0);
  block.write(`${sum.toString(8).padStart(6, '0')}\0`, 148);
  return block;
}

/** All that precedes an entry's bytes in a PAX archive. */
export function tarHeader(header: TarHeader): Buffer {
  const records = (header.xattrs ?? []).map(([name, value]): [string, string] => [
    `SCHILY.xattr.${name}`,
    value,
  ]);
  const block = ustar(TYPE_FLAGS[header.type], header, records);
  if (records.length === 0) return block;
  const body = Buffer.from(records.map(paxRecord).join(''), 'latin1');
  const extension = { name: 'PaxHeader', mode: 0o644, mtimeSeconds: 0, sizeBytes: body.length };
  const first = ustar('x', { type: 'file', ...extension }, []);
  return Buffer.concat([first, body, tarPadding(body.length), block]);
}
