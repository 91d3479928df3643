import { OffshootError } from '@offshoot/contracts';
import { quoteName, type TarEntry } from '@offshoot/tar-reader';

export type Attributes = Pick<TarEntry, 'mode' | 'uid' | 'gid' | 'mtime' | 'xattrs'>;

/** One block, less its header and the end of its table. */
const XATTR_ROOM_BYTES = 4096 - 32 - 4;
const XATTR_NAME_BYTES = 255;
const ACCESS_ACL = 'system.posix_acl_access';
const DEFAULT_ACL = 'system.posix_acl_default';
const ACL_TAGS = [0x01, 0x02, 0x04, 0x08, 0x10, 0x20];

export function badEntry(entry: TarEntry, problem: string): OffshootError {
  return new OffshootError('invalid_image', `${quoteName(entry.name)} ${problem}`);
}

/** An entry's attributes, with only the extended ones that Linux would let such a file have. */
export function attributesOf(entry: TarEntry): Attributes {
  const { type, uid, gid, mtime } = entry;
  const xattrs = new Map<string, Buffer>();
  let bytes = 0;
  for (const [name, value] of entry.xattrs) {
    if (!isKept(name, type)) continue;
    if (name.length > XATTR_NAME_BYTES || /[\0\r\n]/.test(name)) {
      throw badEntry(entry, 'has an extended attribute whose name is too long or not one line');
    }
    const isAcl = name === ACCESS_ACL || name === DEFAULT_ACL;
    if (isAcl && value.length <= 4) continue;
    if (isAcl && !isValidAcl(value)) throw badEntry(entry, 'has a damaged access control list');
    const suffix = isAcl ? 0 : name.length - name.indexOf('.') - 1;
    bytes += 16 + ((suffix + 3) & ~3) + ((value.length + 3) & ~3);
    xattrs.set(name, value);
  }
  if (bytes > XATTR_ROOM_BYTES) {
    throw badEntry(entry, 'has more extended attributes than the 4 KiB that ext4 keeps for a file');
  }
  return { mode: type === 'symlink' ? 0o777 : entry.mode, uid, gid, mtime, xattrs };
}

function isKept(name: string, type: TarEntry['type']): boolean {
  if (name === ACCESS_ACL) return type !== 'symlink';
  if (name === DEFAULT_ACL) return type === 'directory';
  if (/^user\../s.test(name)) return type === 'file' || type === 'directory';
  return /^(security|trusted)\../s.test(name);
}

/** Version 2, then 8 bytes an entry. libext2fs turns it into ext4's own form. */
function isValidAcl(value: Buffer): boolean {
  if (value.length % 8 !== 4 || value.readUInt32LE(0) !== 2) return false;
  for (let at = 4; at < value.length; at += 8) {
    if (!ACL_TAGS.includes(value.readUInt16LE(at))) return false;
  }
  return true;
}
