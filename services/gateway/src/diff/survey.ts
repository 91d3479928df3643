import { OffshootError, type FileChange } from '@offshoot/contracts';

/** A path and a link's target hold 4 KiB each. */
const MAX_FIELD_LENGTH = 8192;
const HEAD = /^(\d{1,6}) (\d{1,10}) (\d{1,10}) (\d{1,15}) ([\d-]{1,64}) (\/.*)$/s;
const TYPES: Record<number, Side['type']> = { 0o10: 'file', 0o04: 'directory', 0o12: 'symlink' };

export type Side = NonNullable<FileChange['before']>;

/** Paths are bytes, one to a character, since a file's name need not be UTF-8. */
export interface Surveyed extends Side {
  path: string;
  target: string;
  /** Its inode and the time of its last change. With the same stamp, a file has the same bytes. */
  stamp: string;
}

export const garbled = () =>
  new OffshootError('corrupt', "the guest's account of its files makes no sense");

function entryOf(head: string, target: string): Surveyed {
  const [, bits, uid, gid, size, stamp = '', path] = HEAD.exec(head) ?? [];
  if (path === undefined) throw garbled();
  const type = TYPES[Number(bits) >> 12] ?? 'other';
  const sizeBytes = type === 'directory' ? 0 : Number(size);
  const owner = { uid: Number(uid), gid: Number(gid) };
  return { path, type, mode: Number(bits) & 0o7777, ...owner, sizeBytes, stamp, target };
}

/** Reads what the agent's `survey` tool writes. */
export async function* parseSurvey(
  pieces: AsyncIterable<Buffer> | Iterable<Buffer>,
): AsyncGenerator<Surveyed, void> {
  let [rest, head] = ['', undefined as string | undefined];
  for await (const piece of pieces) {
    const fields = (rest + piece.toString('latin1')).split('\0');
    if (fields.some(({ length }) => length > MAX_FIELD_LENGTH)) throw garbled();
    rest = fields.pop() ?? '';
    for (const field of fields) {
      if (head !== undefined) yield entryOf(head, field);
      head = head === undefined ? field : undefined;
    }
  }
  if (rest !== '' || head !== undefined) throw garbled();
}

export interface Pair {
  path: string;
  before?: Surveyed;
  after?: Surveyed;
}

/** A folder's entries come straight after it. */
const rankOf = ({ path }: Surveyed) => path.replaceAll('/', '\0');

/** Matches up two surveys by path. */
export async function* paired(
  befores: AsyncIterator<Surveyed, void>,
  afters: AsyncIterator<Surveyed, void>,
): AsyncGenerator<Pair, void> {
  const next = async (side: typeof befores) => (await side.next()).value ?? undefined;
  let [before, after] = await Promise.all([next(befores), next(afters)]);
  while (before ?? after) {
    if (before && after?.path === before.path) {
      yield { path: before.path, before, after };
      [before, after] = await Promise.all([next(befores), next(afters)]);
    } else if (before && (!after || rankOf(before) < rankOf(after))) {
      yield { path: before.path, before };
      before = await next(befores);
    } else if (after) {
      yield { path: after.path, after };
      after = await next(afters);
    }
  }
}
