/** One member of a tar. With no `type`, a path that ends in "/" is a folder, and any other a file. */
export interface Entry {
  path: string | Buffer;
  type?: keyof typeof TYPE_FLAGS;
  data?: string | Buffer;
  /** Of a symlink or a hard link. */
  target?: string;
  mode?: number;
  uid?: number;
  gid?: number;
  device?: [major: number, minor: number];
  xattrs?: Record<string, string | Buffer>;
}

const TYPE_FLAGS = {
  file: '0',
  link: '1',
  symlink: '2',
  char: '3',
  block: '4',
  dir: '5',
  fifo: '6',
  pax: 'x',
} as const;
const BLOCK_BYTES = 512;
const NAME_BYTES = 100;
const MTIME_SECONDS = 1_700_000_000;

const padding = (bytes: number) => Buffer.alloc(-bytes & (BLOCK_BYTES - 1));

function paxRecord(key: string, value: string | Buffer): Buffer {
  const rest = Buffer.concat([Buffer.from(` ${key}=`), Buffer.from(value), Buffer.from('\n')]);
  // The length counts its own digits.
  let length = rest.length;
  while (length !== rest.length + `${length}`.length) length = rest.length + `${length}`.length;
  return Buffer.concat([Buffer.from(`${length}`), rest]);
}

function member(entry: Entry): Buffer[] {
  const path = Buffer.from(entry.path);
  const target = Buffer.from(entry.target ?? '');
  const data = Buffer.from(entry.data ?? '');
  const type = entry.type ?? (path.toString().endsWith('/') ? 'dir' : 'file');
  const header = Buffer.alloc(BLOCK_BYTES);
  const octal = (value: number, offset: number, width: number) =>
    header.write(value.toString(8).padStart(width - 1, '0'), offset);
  path.copy(header, 0, 0, NAME_BYTES);
  octal(entry.mode ?? (type === 'dir' ? 0o755 : type === 'symlink' ? 0o777 : 0o644), 100, 8);
  octal(entry.uid ?? 0, 108, 8);
  octal(entry.gid ?? 0, 116, 8);
  octal(data.length, 124, 12);
  octal(MTIME_SECONDS, 136, 12);
  header.write(`        ${TYPE_FLAGS[type]}`, 148);
  target.copy(header, 157, 0, NAME_BYTES);
  header.write('ustar\x0000', 257);
  octal(entry.device?.[0] ?? 0, 329, 8);
  octal(entry.device?.[1] ?? 0, 337, 8);
  const checksum = header.reduce((sum, byte) => sum + byte, 0);
  header.write(`${checksum.toString(8).padStart(6, '0')}\0`, 148);

  const records = Object.entries(entry.xattrs ?? {}).map(([name, value]) =>
    paxRecord(`SCHILY.xattr.${name}`, value),
  );
  if (path.length > NAME_BYTES) records.push(paxRecord('path', path));
  if (target.length > NAME_BYTES) records.push(paxRecord('linkpath', target));
  const pax =
    records.length > 0 ? member({ path: 'pax', type: 'pax', data: Buffer.concat(records) }) : [];
  return [...pax, header, data, padding(data.length)];
}

/** Writes exactly what it is given, even names that no well-behaved tar would write. */
export function tarOf(entries: Entry[]): Buffer {
  return Buffer.concat([...entries.flatMap(member), Buffer.alloc(2 * BLOCK_BYTES)]);
}
