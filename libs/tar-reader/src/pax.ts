import { malformed } from './errors';
import type { Timestamp } from './types';

/** Keys and values are bytes, as latin1. */
export type PaxRecords = Map<string, string>;

export const SPARSE_MAP = 'GNU.sparse.map';
const SPARSE_PAIR = ['GNU.sparse.offset', 'GNU.sparse.numbytes'];
const SCHILY_XATTR = 'SCHILY.xattr.';
const LIBARCHIVE_XATTR = 'LIBARCHIVE.xattr.';

/** Parses `LENGTH KEY=VALUE\n` records. The repeated keys of sparse format 0.0 become one map. */
export function parsePax(body: Buffer): PaxRecords {
  const text = body.toString('latin1');
  const records: PaxRecords = new Map();
  const sparse: string[] = [];
  for (let at = 0; at < text.length;) {
    const prefix = /^\d{1,8} /.exec(text.slice(at, at + 9))?.[0] ?? '';
    const end = at + Number(prefix);
    const equals = text.indexOf('=', at);
    const key = text.slice(at + prefix.length, equals);
    if (!prefix || equals < 0 || equals >= end || text[end - 1] !== '\n' || !/^[^\0]+$/.test(key)) {
      throw malformed('has a damaged PAX record');
    }
    const value = text.slice(equals + 1, end - 1);
    if (!SPARSE_PAIR.includes(key)) records.set(key, value);
    else if (key === SPARSE_PAIR[sparse.length % 2]) sparse.push(String(decimal(value, key)));
    else throw malformed('has a sparse map that is out of order');
    at = end;
  }
  if (sparse.length > 0) records.set(SPARSE_MAP, sparse.join(','));
  return records;
}

export function decimal(text: string, what: string): number {
  const value = /^\d{1,20}$/.test(text) ? Number(text) : NaN;
  if (!Number.isSafeInteger(value)) throw malformed(`has a ${what} that is not a number`);
  return value;
}

export function paxTime(text: string): Timestamp {
  const match = /^(-?)(\d{1,15})(?:\.(\d*))?$/.exec(text);
  if (!match) throw malformed('has a time that is not a number');
  const seconds = Number(match[2]);
  const nanos = Number((match[3] ?? '').slice(0, 9).padEnd(9, '0'));
  if (!match[1]) return { seconds, nanos };
  return nanos ? { seconds: -seconds - 1, nanos: 1e9 - nanos } : { seconds: 0 - seconds, nanos };
}

function unescape(name: string, escapes: RegExp): string {
  return name.replace(escapes, (code) => String.fromCharCode(parseInt(code.slice(1), 16)));
}

export function paxXattrs(records: PaxRecords): Map<string, Buffer> {
  const xattrs = new Map<string, Buffer>();
  for (const [key, value] of records) {
    if (key.startsWith(LIBARCHIVE_XATTR)) {
      if (!/^[A-Za-z0-9+/]*={0,2}$/.test(value)) {
        throw malformed('has an extended attribute that is not base64');
      }
      const name = unescape(key.slice(LIBARCHIVE_XATTR.length), /%[0-9a-f]{2}/gi);
      xattrs.set(name, Buffer.from(value, 'base64'));
    } else if (key.startsWith(SCHILY_XATTR)) {
      const name = key.slice(SCHILY_XATTR.length);
      // libarchive writes each attribute both ways, under one escaped name.
      if (records.has(LIBARCHIVE_XATTR + name)) continue;
      // GNU tar escapes just these two.
      xattrs.set(unescape(name, /%25|%3D/g), Buffer.from(value, 'latin1'));
    }
  }
  return xattrs;
}
