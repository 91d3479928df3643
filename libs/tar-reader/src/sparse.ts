import type { ByteStream } from './byte-stream';
import { malformed, oversized } from './errors';
import { BLOCK_BYTES, numberAt } from './header';
import { decimal, type PaxRecords, SPARSE_MAP } from './pax';
import type { Extent } from './types';

export const MAX_SPARSE_EXTENTS = 262_144;

/** `numbers` holds an offset and a length for each extent. */
export interface SparseMap {
  sizeBytes: number;
  numbers: number[];
}

function checkCount(extents: number): void {
  if (extents > MAX_SPARSE_EXTENTS) {
    throw oversized(`has a sparse file of more than ${MAX_SPARSE_EXTENTS} parts`);
  }
}

/** The old GNU form: four extents in the header, and 21 in each block that follows it. */
export async function readOldMap(header: Buffer, stream: ByteStream): Promise<SparseMap> {
  const sizeBytes = numberAt(header, 483, 12, 'size');
  const numbers: number[] = [];
  let table = header.subarray(386, 483);
  for (let blocks = 0; ; blocks++) {
    checkCount(blocks * 21);
    for (let at = 0; at + 24 < table.length && table[at] !== 0; at += 24) {
      numbers.push(numberAt(table, at, 12, 'size'), numberAt(table, at + 12, 12, 'size'));
    }
    if (table.at(-1) === 0) return { sizeBytes, numbers };
    table = (await stream.exactly(BLOCK_BYTES)).subarray(0, 505);
  }
}

/** Format 1.0: a count and then the numbers, one a line, in whole blocks before the data. */
async function readLeadingMap(stream: ByteStream, end: number): Promise<number[]> {
  let text = '';
  const next = async (): Promise<number> => {
    if (!text.includes('\n') && stream.position + BLOCK_BYTES <= end) {
      text += (await stream.exactly(BLOCK_BYTES)).toString('latin1');
    }
    const length = text.indexOf('\n');
    if (length < 0) throw malformed('has a damaged sparse map');
    const value = decimal(text.slice(0, length), 'sparse map entry');
    text = text.slice(length + 1);
    return value;
  };
  const count = await next();
  checkCount(count);
  const numbers: number[] = [];
  while (numbers.length < count * 2) numbers.push(await next());
  return numbers;
}

/** Formats 0.0, 0.1 and 1.0. Null if the file, whose bytes stop at `end`, is not sparse. */
export async function readPaxMap(
  records: PaxRecords,
  stream: ByteStream,
  end: number,
): Promise<SparseMap | null> {
  const major = records.get('GNU.sparse.major');
  const size = records.get('GNU.sparse.realsize') ?? records.get('GNU.sparse.size');
  const map = records.get(SPARSE_MAP);
  if (major === undefined && size === undefined && map === undefined) return null;
  const sizeBytes = decimal(size ?? '', 'sparse file size');
  if (major === '1' && records.get('GNU.sparse.minor') === '0') {
    return { sizeBytes, numbers: await readLeadingMap(stream, end) };
  }
  if ((major ?? '0') !== '0') throw malformed('has a sparse file of an unknown format');
  const numbers = map ? map.split(',').map((text) => decimal(text, 'sparse map entry')) : [];
  return { sizeBytes, numbers };
}

/** The extents that hold bytes. They must be in order, in the file, and add up to what is stored. */
export function extentsOf({ sizeBytes, numbers }: SparseMap, storedBytes: number): Extent[] {
  checkCount(numbers.length / 2);
  const extents: Extent[] = [];
  let end = 0;
  let total = 0;
  for (let at = 0; at < numbers.length; at += 2) {
    const [offset = -1, length = -1] = numbers.slice(at, at + 2);
    if (offset < end || length < 0) throw malformed('has a sparse map that is out of order');
    end = offset + length;
    total += length;
    if (length > 0) extents.push({ offset, length });
  }
  if (end > sizeBytes || total !== storedBytes) {
    throw malformed('has a sparse map that does not match its file');
  }
  return extents;
}
