import { ByteStream } from './byte-stream';
import { malformed, oversized, quoteName } from './errors';
import { BLOCK_BYTES, type Header, isZeroBlock, padded, parseHeader, untilNul } from './header';
import { decimal, parsePax, type PaxRecords, paxTime, paxXattrs } from './pax';
import { extentsOf, MAX_SPARSE_EXTENTS, readOldMap, readPaxMap, type SparseMap } from './sparse';
import type { EntryType, Extent, Piece, TarEntry, TarOptions } from './types';

export const TAR_LIMITS = {
  /** One PAX header, long name or long link. */
  extensionBytes: 1024 * 1024,
  /** Such headers before one entry. */
  extensions: 16,
  /** Global PAX records in force at once. */
  globalRecords: 64,
  globalBytes: 16 * 1024,
  sparseExtents: MAX_SPARSE_EXTENTS,
  /** What follows the end marker. */
  trailingBytes: 16 * 1024 * 1024,
} as const;

const MAX_ID = 0xffff_ffff;
const TYPES: Record<string, EntryType> = {
  '\0': 'file',
  '0': 'file',
  '1': 'hardlink',
  '2': 'symlink',
  '3': 'char',
  '4': 'block',
  '5': 'directory',
  '6': 'fifo',
  '7': 'file',
  S: 'file',
};
/** PAX (local, Solaris's local, global), GNU's long name and link, and a volume's label. */
const EXTENSIONS = 'xXgLKV';

/**
 * The entries of a plain tar archive, in order. Reads `source` to its end, so an error that it
 * throws last is seen. A damaged or truncated archive is `invalid_image`, and one that passes a
 * limit is `too_large`. The source must not reuse the chunks that it has yielded.
 */
export async function* readTar(
  source: AsyncIterable<Uint8Array>,
  { maxBytes = Number.MAX_SAFE_INTEGER, endMarkerOptional = false }: TarOptions = {},
): AsyncGenerator<TarEntry, void> {
  const stream = new ByteStream(source, maxBytes);
  const globals: PaxRecords = new Map();
  let locals: PaxRecords = new Map();
  let extensions = 0;
  let announced = false;
  try {
    for (;;) {
      const block = await stream.upTo(BLOCK_BYTES);
      if (isZeroBlock(block)) {
        if (announced) throw malformed('is truncated: it stops between the headers of an entry');
        if (block.length < BLOCK_BYTES && !endMarkerOptional) throw stream.truncated();
        return await readTrailer(stream);
      }
      if (block.length < BLOCK_BYTES) throw stream.truncated();
      const header = parseHeader(block, stream.position - BLOCK_BYTES);
      if (EXTENSIONS.includes(header.flag)) {
        if (++extensions > TAR_LIMITS.extensions) {
          throw oversized(`has more than ${TAR_LIMITS.extensions} headers for one entry`);
        }
        const records = await readExtension(header, stream);
        if (header.flag === 'g') addGlobals(globals, records);
        else locals = new Map([...locals, ...records]);
        announced ||= header.flag !== 'g' && header.flag !== 'V';
        continue;
      }
      const records = globals.size > 0 ? new Map([...globals, ...locals]) : locals;
      const entry = await readEntry(header, block, records, stream);
      const end = entry.dataOffset + entry.storedBytes;
      const next = padded(end);
      yield entry;
      if (!(await stream.skipTo(end))) throw stream.truncated();
      await stream.skipTo(next);
      locals = new Map();
      extensions = 0;
      announced = false;
    }
  } finally {
    await stream.close();
  }
}

async function readTrailer(stream: ByteStream): Promise<void> {
  if (!isZeroBlock(await stream.upTo(BLOCK_BYTES))) {
    throw malformed(`has a blank header before byte ${stream.position}`);
  }
  if (await stream.skipTo(stream.position + TAR_LIMITS.trailingBytes + 1)) {
    throw oversized(`goes on for more than ${TAR_LIMITS.trailingBytes} bytes after its end`);
  }
}

/** A long name or link comes back as the PAX record that means the same. */
async function readExtension({ flag, size }: Header, stream: ByteStream): Promise<PaxRecords> {
  if (size > TAR_LIMITS.extensionBytes) {
    throw oversized(`has a header of more than ${TAR_LIMITS.extensionBytes} bytes`);
  }
  const body = (await stream.exactly(padded(size))).subarray(0, size);
  if (flag === 'V') return new Map();
  if (flag !== 'L' && flag !== 'K') return parsePax(body);
  return new Map([[flag === 'L' ? 'path' : 'linkpath', untilNul(body).toString('latin1')]]);
}

function addGlobals(globals: PaxRecords, records: PaxRecords): void {
  for (const [key, value] of records) {
    if (value === '') globals.delete(key);
    else globals.set(key, value);
  }
  let bytes = 0;
  for (const [key, value] of globals) bytes += key.length + value.length;
  if (globals.size > TAR_LIMITS.globalRecords || bytes > TAR_LIMITS.globalBytes) {
    throw oversized('has too many global PAX records');
  }
}

async function readEntry(
  header: Header,
  block: Buffer,
  records: PaxRecords,
  stream: ByteStream,
): Promise<TarEntry> {
  // An empty record leaves the header's own field in force.
  const field = <T>(key: string, parse: (text: string, what: string) => T, own: T): T => {
    const text = records.get(key);
    return text ? parse(text, key) : own;
  };
  const name = field('GNU.sparse.name', nameBytes, field('path', nameBytes, header.name));
  if (name.length === 0) throw malformed('has an entry with no name');
  const size = field('size', decimal, header.size);
  let type = TYPES[header.flag];
  if (!type) {
    const flag = quoteName(Buffer.from(header.flag, 'latin1'));
    throw malformed(`has ${quoteName(name)}, of the unknown type ${flag}`);
  }
  // Before ustar, only the final slash marked a folder.
  if (type === 'file' && size === 0 && name.at(-1) === 0x2f) type = 'directory';
  const uid = field('uid', decimal, header.uid);
  const gid = field('gid', decimal, header.gid);
  const { devMajor, devMinor } = header;
  if ([uid, gid, devMajor, devMinor].some((id) => id < 0 || id > MAX_ID)) {
    throw malformed(`has ${quoteName(name)}, whose owner or device number is out of range`);
  }

  let map: SparseMap | null = null;
  if (header.flag === 'S') {
    if (header.format !== 'gnu') throw malformed('has a sparse file of an unknown format');
    map = await readOldMap(block, stream);
  }
  // Only a file has bytes after its header, whatever size another type states.
  const end = stream.position + (type === 'file' ? size : 0);
  stream.expect(end - stream.position);
  if (type === 'file' && records.size > 0) map ??= await readPaxMap(records, stream, end);
  const dataOffset = stream.position;
  const storedBytes = end - dataOffset;
  const sparse = map && extentsOf(map, storedBytes);
  const isLink = type === 'symlink' || type === 'hardlink';
  return {
    type,
    name,
    linkName: isLink ? field('linkpath', nameBytes, header.linkName) : Buffer.alloc(0),
    mode: header.mode,
    uid,
    gid,
    mtime: field('mtime', paxTime, { seconds: header.mtime, nanos: 0 }),
    devMajor,
    devMinor,
    xattrs: paxXattrs(records),
    sizeBytes: map?.sizeBytes ?? storedBytes,
    sparse,
    dataOffset,
    storedBytes,
    content: () => readContent(stream, dataOffset, sparse ?? [{ offset: 0, length: storedBytes }]),
  };
}

function nameBytes(text: string): Buffer {
  if (text.includes('\0')) throw malformed('has a name with a NUL byte in it');
  return Buffer.from(text, 'latin1');
}

async function* readContent(
  stream: ByteStream,
  dataOffset: number,
  extents: Extent[],
): AsyncGenerator<Piece, void> {
  let position = dataOffset;
  for (const { offset, length } of extents) {
    for (let done = 0; done < length;) {
      if (stream.position !== position) throw new Error('the archive has moved past this content');
      const data = await stream.some(length - done);
      if (data.length === 0) throw stream.truncated();
      position += data.length;
      yield { offset: offset + done, data };
      done += data.length;
    }
  }
}
