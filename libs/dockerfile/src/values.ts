import { isIP } from 'node:net';
import { posix } from 'node:path';
import { hasWildcard, nameMatcher } from './pattern';
import { quoted, refusal } from './refusal';

const MAX_PATH_BYTES = 4095;
const OCTAL_MODE = /^0*[0-7]{1,4}$/;
const MODE_CLAUSE = /^([ugoa]*)((?:[-+=][rwxXst]*)+)$/;
const WHO_BITS: Record<string, number> = { u: 0o4700, g: 0o2070, o: 0o1007, a: 0o7777 };
const WHAT_BITS: Record<string, number> = { r: 0o444, w: 0o222, x: 0o111, s: 0o6000, t: 0o1000 };

/** Where COPY or ADD takes something from. */
export type CopySource =
  /** Absolute, within the context or the stage, and perhaps a glob. */
  | { kind: 'path'; path: string }
  | { kind: 'url'; url: string; name: string; checksum: string | undefined }
  | { kind: 'text'; name: string; text: string };

export function checkMode(mode: string): string {
  const valid = OCTAL_MODE.test(mode) || mode.split(',').every((part) => MODE_CLAUSE.test(part));
  if (valid && mode.length <= 64) return mode;
  throw refusal(`--chmod takes a mode such as 755 or u+x, not ${quoted(mode)}`);
}

export const isOctalMode = (mode: string) => OCTAL_MODE.test(mode);

/** A file's permissions after a `--chmod`. */
export function applyMode(change: string, mode: number, isDirectory: boolean): number {
  if (isOctalMode(change)) return parseInt(change, 8);
  const bitsOf = (letters: string, table: Record<string, number>) =>
    [...letters].reduce((bits, letter) => bits | (table[letter] ?? 0), 0);
  let result = mode;
  for (const clause of change.split(',')) {
    const [, who, actions = ''] = MODE_CLAUSE.exec(clause) ?? [];
    const mask = bitsOf(who || 'a', WHO_BITS);
    for (const action of actions.split(/(?=[-+=])/)) {
      const letters = isDirectory || mode & 0o111 ? action.replaceAll('X', 'x') : action;
      const bits = bitsOf(letters, WHAT_BITS) & mask;
      if (action.startsWith('=')) result &= ~mask;
      result = action.startsWith('-') ? result & ~bits : result | bits;
    }
  }
  return result;
}

export function checkUser(user: string): string {
  if (/^[^\s:]{1,128}(:[^\s:]{1,128})?$/.test(user)) return user;
  throw refusal(`${quoted(user)} is not USER or USER:GROUP`);
}

export function checkChecksum(checksum: string): string {
  if (/^sha(256:[0-9a-f]{64}|384:[0-9a-f]{96}|512:[0-9a-f]{128})$/.test(checksum)) return checksum;
  throw refusal(`--checksum takes "sha256:" and 64 hex digits, not ${quoted(checksum)}`);
}

function portRange(text: string): { first: number; last: number } | null {
  const [, low, high] = /^(\d+)(?:-(\d+))?$/.exec(text) ?? [];
  const [first, last] = [Number(low), Number(high ?? low)];
  return first <= last && last <= 65_535 ? { first, last } : null;
}

/** Checks the `[ADDRESS:]PORTS` that may come before an exposed range of `width` more ports. */
function isHostSide(parts: string[], width: number): boolean {
  const address = parts
    .slice(0, -1)
    .join(':')
    .replace(/^\[(.*)\]$/, '$1');
  if (address !== '' && !isIP(address)) return false;
  const ports = parts.at(-1);
  if (!ports) return true;
  const range = portRange(ports);
  return range !== null && (width === 0 || range.last - range.first === width);
}

/** `80` becomes `80/tcp`, and so does `8080:80`, as for Docker. A range stays a range. */
export function parsePort(text: string): string {
  const parts = text.toLowerCase().split(':');
  const [, ports = '', protocol] = /^([^/]*)(?:\/(tcp|udp|sctp)?)?$/.exec(parts.pop() ?? '') ?? [];
  const range = portRange(ports);
  if (range && isHostSide(parts, range.last - range.first)) {
    const { first, last } = range;
    return `${first}${last > first ? `-${last}` : ''}/${protocol ?? 'tcp'}`;
  }
  throw refusal(`${quoted(text)} is not a port, such as 80, 53/udp or 8000-8010`);
}

/** An absolute path with no `.` or `..`, which never leads above the root. */
export function absolutePath(from: string, path: string): string {
  const absolute = posix.resolve('/', from, path);
  if (Buffer.byteLength(absolute) <= MAX_PATH_BYTES) return absolute;
  throw refusal(`the path ${quoted(absolute)} is longer than ${MAX_PATH_BYTES} bytes`);
}

function urlSource(text: string, checksum: string | undefined): CopySource {
  // It is not quoted, since there is no telling which part of it is a password.
  if (!URL.canParse(text)) throw refusal('a source starts like a URL, but is not a valid one');
  const { href: url, pathname } = new URL(text);
  const bytes = Buffer.from(
    pathname.replace(/%([0-9a-f]{2})/gi, (_, hex: string) =>
      String.fromCharCode(parseInt(hex, 16)),
    ),
    'latin1',
  );
  const name = posix.basename(bytes.toString());
  return { kind: 'url', url, name: /^\.{0,2}$|\0/.test(name) ? '__unnamed__' : name, checksum };
}

export function parseSource(text: string, isAdd: boolean, checksum?: string): CopySource {
  const isUrl = /^https?:\/\//.test(text);
  if (/^(git@[^/]*:|(git|ssh):\/\/)/.test(text) || (isUrl && /^[^?#]*\.git([?#]|$)/.test(text))) {
    throw refusal('a git repository is not supported as a source');
  }
  if (isUrl && !isAdd) throw refusal('COPY takes no URL; ADD does');
  if (isUrl) return urlSource(text, checksum);
  if (checksum !== undefined) throw refusal('--checksum goes with an http or https source');
  const path = absolutePath('/', text);
  // Compiling a glob is what finds a malformed one.
  path.split('/').filter(hasWildcard).forEach(nameMatcher);
  return { kind: 'path', path };
}
