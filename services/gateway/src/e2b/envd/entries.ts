import type { FileEntry } from '@offshoot/contracts';

/** A file's metadata is its extended attributes under this name. */
export const METADATA_PREFIX = 'user.e2b.';

const TYPES = {
  file: 'FILE_TYPE_FILE',
  directory: 'FILE_TYPE_DIRECTORY',
  symlink: 'FILE_TYPE_SYMLINK',
  other: undefined,
};
const MARKS = { file: '-', directory: 'd', symlink: 'L', other: '?' };

export function metadataOf({ attributes = {} }: FileEntry): Record<string, string> | undefined {
  const pairs = Object.entries(attributes)
    .filter(([name]) => name.startsWith(METADATA_PREFIX))
    .map(([name, value]) => [name.slice(METADATA_PREFIX.length), value] as const);
  return pairs.length > 0 ? Object.fromEntries(pairs) : undefined;
}

/** Protobuf's times lie in the years 1 to 9999, and a guest may claim any. */
const timeOf = (ms: number) => new Date(Math.min(Math.max(ms, -62e12), 253e12)).toISOString();

export function entryOf(entry: FileEntry) {
  const { name, path, type, mode, owner, group, resolved } = entry;
  const rights = [...'rwxrwxrwx'].map((mark, at) => (mode & (0o400 >> at) ? mark : '-'));
  return {
    name,
    path,
    owner,
    group,
    type: TYPES[resolved?.type ?? type],
    size: `${entry.sizeBytes}`,
    mode: mode & 0o777,
    permissions: MARKS[type] + rights.join(''),
    modifiedTime: timeOf(entry.modifiedMs),
    symlinkTarget: resolved?.path ?? entry.symlinkTarget ?? undefined,
    metadata: metadataOf(entry),
  };
}
